"""A run's files: its folder, checkpoints, status and lease."""
