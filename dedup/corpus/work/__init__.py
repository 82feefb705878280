"""Runs an analysis as tasks over a folder of files, so that it streams, spills, and spreads over cores or machines."""
