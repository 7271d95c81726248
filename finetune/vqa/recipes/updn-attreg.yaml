# AttReg on a trained model (--init). From scratch, add --optimizer.learning_rate 2e-3 --train.epochs 30.
format_version: 1
architecture: updn
model: # used without --init only
  max_tokens: 14
  word_width: 300
  width: 1024
  dropout: 0.2
head_dropout: 0.5
attreg:
  enabled: true
  weight: 5
  key_objects: 4
  min_similarity: 0.6
  attended_percent: 20
train:
  epochs: 10
  batch_size: 512
  micro_batch_size: 512
optimizer:
  name: adamax
  learning_rate: 2.0e-5
  beta2: 0.999
  schedule: constant
  warmup_steps: 0
  weight_decay: 0
  clip_norm: 0.25
