"""The paths that keep a GPU from waiting for Python, and the self-check that each must pass first."""
