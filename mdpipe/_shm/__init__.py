"""Columns, their Arrow encoding, shared memory and control channels."""
