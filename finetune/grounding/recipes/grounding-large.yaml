# The paper's RefCOCO+ recipe for ERNIE-ViL large, with the official code's schedule.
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
  max_tokens: 80
  dropout: 0.1
train:
  epochs: 20
  batch_size: 256
  micro_batch_size: 128
optimizer:
  learning_rate: 1.0e-4
  layer_decay: 0.9
  schedule: constant
  warmup_steps: 940
  decay_epochs: [7, 10, 15]
  decay_factor: 0.2
