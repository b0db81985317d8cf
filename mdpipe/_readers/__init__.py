"""Readers of the built-in sources, one format a file."""
