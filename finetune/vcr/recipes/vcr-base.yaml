# The paper's VCR recipe for ERNIE-ViL base, with the official code's schedule.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: base
  max_tokens: 80
train:
  epochs: 6
  batch_size: 64 # questions, each with 4 answers and 4 rationales
  micro_batch_size: 16
  compile: gpu
optimizer:
  learning_rate: 1.0e-4
  layer_decay: 0.9
  schedule: constant
  warmup_steps: 3327 # an epoch
  decay_epochs: [2, 3]
  decay_factor: 0.1
