"""Finds the requests in a parsed record, one module for each family of log shapes."""
