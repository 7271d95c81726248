# `tiny` with the paper's six objectives alone, and the settings that did best for those on the val split.
format_version: 2
extends: pretraining.yaml
objectives:
  weights: {contrastive: 0}
train:
  epochs: 16 # half of the pairs are false, so these make as many passes as 8 with the contrastive objective
optimizer:
  learning_rate: 1.0e-3
  warmup_steps: 100
  decay_epochs: [12, 14.7]
  decay_factor: 0.25
