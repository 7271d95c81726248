# Visual entailment, for a model of the pretraining recipe `tiny` given as --init.
format_version: 2
task: entailment
train:
  epochs: 5
  batch_size: 32
  precision: fp32
optimizer:
  learning_rate: 2.0e-4
  schedule: constant
  warmup_steps: 20
