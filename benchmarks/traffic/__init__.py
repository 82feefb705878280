"""Slices of the four logs through blend, an isolated prefix cache and llama.cpp."""
