"""Measures how far blended replies are from a full prefill, while the engine serves."""
