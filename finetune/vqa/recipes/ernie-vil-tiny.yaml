# VQA for the pretraining recipe `tiny`.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: tiny
head_dropout: 0.1
data:
  min_answer_count: 1
train:
  epochs: 8
  batch_size: 64
  precision: fp32 # at this width, a CPU's bf16 is slower
  checkpoint_every: 500
optimizer:
  learning_rate: 5.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [6]
