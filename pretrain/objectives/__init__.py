"""Masking, batches and losses of pretraining: the paper's six objectives, and a contrastive one."""
