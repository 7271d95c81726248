# The paper's RefCOCO+ recipe for ERNIE-ViL base, with the official code's schedule.
format_version: 1
model: # used without --init only, apart from dropout and max_tokens
  text_checkpoint: google-bert/bert-base-uncased
  text_init: all
  text_layers: 12
  text_width: 768
  text_heads: 12
  text_ffn: 3072
  visual_layers: 6
  visual_width: 1024
  visual_heads: 8
  visual_ffn: 1024
  co_width: 1024
  co_heads: 8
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
