# The paper's VQA recipe for ERNIE-ViL large.
format_version: 1
model: # used without --init only, apart from dropout and max_tokens
  text_checkpoint: google-bert/bert-large-uncased
  text_init: all
  text_layers: 24
  text_width: 1024
  text_heads: 16
  text_ffn: 4096
  visual_layers: 6
  visual_width: 1024
  visual_heads: 16
  visual_ffn: 4096
  co_width: 1024
  co_heads: 16
  max_tokens: 36
  dropout: 0.1
head_dropout: 0.5
data:
  min_answer_count: 9
train:
  epochs: 12
  batch_size: 256
  micro_batch_size: 32
  compile: gpu
optimizer:
  learning_rate: 1.0e-4
  schedule: constant
  warmup_steps: 1000 # the paper does not give its warm-up
  decay_epochs: [6, 9]
  decay_factor: 0.1
  weight_decay: 0.01
  clip_norm: 1.0
