# Retrieval for the pretraining recipe `small`.
format_version: 2
model: # used without --init only, apart from dropout and max_tokens
  extends: small
ranking:
  loss: softmax
train:
  epochs: 8
  batch_size: 32
  checkpoint_every: 500
optimizer:
  learning_rate: 1.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [6]
