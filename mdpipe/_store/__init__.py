"""Where caches keep their rows and bytes: files that several processes fill and read at once."""
