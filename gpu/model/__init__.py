"""Runs `transformers` models over the pool: one packed pass, with cord attention in place of their own."""
