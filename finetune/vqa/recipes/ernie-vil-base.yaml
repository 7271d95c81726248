# The paper's VQA recipe for ERNIE-ViL base.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: base
head_dropout: 0.5
data:
  min_answer_count: 9
train:
  epochs: 12
  batch_size: 256
  micro_batch_size: 128
  compile: gpu
optimizer:
  learning_rate: 1.0e-4
  schedule: constant
  warmup_steps: 1000 # the paper does not give its warm-up
  decay_epochs: [6, 9]
  decay_factor: 0.1
  weight_decay: 0.01
  clip_norm: 1.0
