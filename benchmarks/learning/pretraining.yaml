# `tiny`, with the settings that did best on the sample's val split.
format_version: 2
extends: tiny
model:
  image_token: pooled
  dropout: 0
  feature_dropout: 0.2
objectives:
  weights: {matching: 2.5}
train:
  epochs: 8
  log_every: 50
optimizer:
  learning_rate: 2.0e-3
  weight_decay: 0.1
  epsilon: 2.0e-5
  schedule: constant
  warmup_steps: 50
  decay_epochs: [5.4, 6.2, 7, 7.6]
  decay_factor: 0.55
