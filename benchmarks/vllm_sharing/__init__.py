"""Device blocks, tokens and scheduler time for many tenants of one opening, in vLLM's real scheduler."""
