"""The job that turns captions and regions into shards."""
