"""The gateway's CPU time for a request and for an event, and the delay that it adds, beside a bare aiohttp proxy."""
