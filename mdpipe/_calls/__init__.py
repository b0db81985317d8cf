"""Calling a user's function that waits: on many rows at once, as a coroutine, and again after an error."""
