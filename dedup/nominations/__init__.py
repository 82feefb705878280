"""Finds shared openings in live traffic with the analyser's mining, while keeping only digests of each request."""
