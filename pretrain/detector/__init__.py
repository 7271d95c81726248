"""The detector as a task for the engine."""
