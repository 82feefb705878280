"""Finds chunks in a prompt's tokens: anchors propose, and comparing tokens decides."""
