from stores import bucket, served  # noqa: F401
