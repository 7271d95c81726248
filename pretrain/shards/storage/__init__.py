"""Reading the bytes of shards, from folders and from URLs."""
