"""Relays requests to other engines, with a salt for each tenant. Loads no torch."""
