"""Nominates the openings that a server's own traffic shares, and publishes those that the operator stands behind."""
