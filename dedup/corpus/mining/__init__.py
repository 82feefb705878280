"""Nominates the text that several tenants send. Only the operator publishes it."""
