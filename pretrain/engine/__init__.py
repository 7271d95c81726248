"""The one training loop. It knows nothing of shards, text or any model."""
