# The paper's Flickr30K recipe for ERNIE-ViL base, with the official code's schedule.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: base
  max_tokens: 48
ranking:
  loss: circle
train:
  epochs: 40
  batch_size: 64 # captions, each with 21 images
  micro_batch_size: 8
  compile: gpu
optimizer:
  learning_rate: 1.0e-5
  layer_decay: 1.0 # the official recipe for this task has none
  schedule: constant
  warmup_steps: 9060
  decay_epochs: [24, 32]
  decay_factor: 0.1
