# Bottom-up and top-down attention with weight norm and ReLU.
format_version: 2
architecture: updn
model:
  max_tokens: 14
  word_width: 300
  width: 1024
  dropout: 0.2
head_dropout: 0.5
data:
  min_answer_count: 9
train:
  epochs: 30
  batch_size: 512
  micro_batch_size: 512
optimizer:
  name: adamax
  learning_rate: 2.0e-3
  beta2: 0.999
  schedule: constant
  warmup_steps: 0
  weight_decay: 0
  clip_norm: 0.25
