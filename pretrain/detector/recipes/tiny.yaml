# Learns the generated scenes from random weights, within minutes on a CPU.
format_version: 1
model:
  blocks: [1, 1, 1, 1]
  width: 12
  image_size: 224
  anchor_sides: [40, 72]
  anchor_ratios: [1]
  proposer_width: 48
  candidates: 200
  proposals: 32
  pool_size: 4
losses:
  anchors: 64
  regions: 16
  candidates: 200
  proposals: 64
train:
  epochs: 3
  batch_size: 8
  micro_batch_size: 8
optimizer:
  learning_rate: 1.0e-3
  schedule: constant
  warmup_steps: 50
  decay_epochs: [2.5]
