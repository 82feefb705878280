"""Checks an OpenAI-compatible server from outside, as two of its tenants. Never imports torch."""
