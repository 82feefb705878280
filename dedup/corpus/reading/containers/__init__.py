"""Splits a file into records of JSON text, one module for each file format."""
