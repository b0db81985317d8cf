"""One module a loader. Each has `batches(job)`, an endless generator of tuples of NumPy arrays."""
