# Bottom-up and top-down attention as in the paper. Early stopping needs validation questions or a hold-out.
format_version: 2
architecture: butd
model:
  max_tokens: 14
  word_width: 300
  width: 512
head_dropout: 0
data:
  min_answer_count: 9
train:
  epochs: 30
  patience: 3
  batch_size: 512
  micro_batch_size: 512
optimizer: # AdaDelta's usual constants; the paper gives none
  name: adadelta
  learning_rate: 1.0
  beta2: 0.95
  epsilon: 1.0e-6
  schedule: constant
  warmup_steps: 0
  weight_decay: 0
  clip_norm: 0
