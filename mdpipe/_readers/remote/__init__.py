"""Objects in buckets, on web servers and in fsspec's filesystems, read as files are."""
