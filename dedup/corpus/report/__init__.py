"""The files that an analysis leaves."""
