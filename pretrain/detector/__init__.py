"""Training the bottom-up detector, as a task for the engine."""
