# The paper's detector, from ImageNet weights. Its SGD is replaced by AdamW.
format_version: 1
backbone: timm/resnet101.tv_in1k
train:
  epochs: 16
  batch_size: 16
  micro_batch_size: 2
optimizer:
  learning_rate: 1.0e-4
  beta2: 0.999
  schedule: constant
  warmup_steps: 1000
  decay_epochs: [14]
  weight_decay: 0.05
