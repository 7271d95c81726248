# VQA for the pretraining recipe `small`.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: small
head_dropout: 0.1
data:
  min_answer_count: 1
train:
  epochs: 8
  batch_size: 64
  checkpoint_every: 500
optimizer:
  learning_rate: 2.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [6]
