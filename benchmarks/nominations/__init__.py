"""What a server gains by nominating openings from its own traffic, and what that costs a request."""
