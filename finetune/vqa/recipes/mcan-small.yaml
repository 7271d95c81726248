# MCAN as in the paper.
format_version: 2
architecture: mcan
model:
  max_tokens: 14
  word_width: 300
  layer: sa-sga
  arrangement: encoder-decoder
  layers: 6
  width: 512
  heads: 8
  ffn: 2048
  reduction_width: 512
  fused_width: 1024
  dropout: 0.1
head_dropout: 0
data:
  min_answer_count: 9
train:
  epochs: 13
  batch_size: 64
  micro_batch_size: 64
  compile: gpu
optimizer:
  learning_rate: 1.0e-4
  schedule: constant
  warmup_steps: 0
  warmup_epochs: 3
  decay_epochs: [10, 12]
  decay_factor: 0.2
  beta2: 0.98
  epsilon: 1.5625e-11 # 1e-9 on the paper's loss, which is summed over the 64 questions
  weight_decay: 0
  clip_norm: 0
