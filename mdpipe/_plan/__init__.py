"""The frozen graph, the order of work in it, and cursors. Pure Python: the supervisor loads no NumPy."""
