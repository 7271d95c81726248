# Grounding for the pretraining recipe `tiny`.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: tiny
  dropout: 0
  feature_dropout: 0.2
loss: softmax
train:
  epochs: 8
  batch_size: 64
  precision: fp32 # at this width, a CPU's bf16 is slower
  checkpoint_every: 500
optimizer:
  learning_rate: 7.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [5, 7]
  weight_decay: 0.1
  epsilon: 2.0e-5
  decay_factor: 0.25
