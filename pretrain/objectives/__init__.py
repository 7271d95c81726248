"""Masking, batches and losses of the six pretraining objectives."""
