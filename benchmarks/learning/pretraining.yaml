# `tiny`, with the settings that did best on the sample's val split.
format_version: 1
model:
  text_init: words
  text_layers: 2
  text_width: 128
  text_heads: 4
  text_ffn: 256
  visual_layers: 1
  visual_width: 128
  visual_heads: 4
  visual_ffn: 256
  co_width: 256
  co_heads: 4
  image_token: pooled
  init_scale: fan_in
  dropout: 0
  feature_dropout: 0.2
objectives:
  weights:
    matching: 2.5
train:
  epochs: 16
  batch_size: 64
  precision: fp32
  log_every: 50
  checkpoint_every: 500
optimizer:
  learning_rate: 1.0e-3
  weight_decay: 0.1
  epsilon: 2.0e-5
  schedule: constant
  warmup_steps: 100
  decay_epochs: [12, 14.7]
  decay_factor: 0.25
