# The paper's RefCOCO+ recipe for ERNIE-ViL base, with the official code's schedule.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: base
  max_tokens: 80
train:
  epochs: 20
  batch_size: 256
  micro_batch_size: 128
  compile: gpu
optimizer:
  learning_rate: 1.0e-4
  layer_decay: 0.9
  schedule: constant
  warmup_steps: 940
  decay_epochs: [7, 10, 15]
  decay_factor: 0.2
