"""Keeping ranks together: signals, failures, stopping and Slurm."""
