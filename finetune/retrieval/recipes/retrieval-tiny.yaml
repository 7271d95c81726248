# Retrieval for the pretraining recipe `tiny`.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: tiny
  dropout: 0
  feature_dropout: 0.2
ranking:
  loss: softmax
head_dropout: 0
train:
  epochs: 4
  batch_size: 32
  precision: fp32 # at this width, a CPU's bf16 is slower
  checkpoint_every: 500
optimizer:
  learning_rate: 5.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [2.5, 3.5]
  weight_decay: 0.1
  epsilon: 2.0e-5
  decay_factor: 0.25
