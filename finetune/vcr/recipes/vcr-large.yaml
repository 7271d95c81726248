# The paper's VCR recipe for ERNIE-ViL large, with the official code's schedule.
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
  epochs: 6
  batch_size: 64 # questions, each with 4 answers and 4 rationales
  micro_batch_size: 8
optimizer:
  learning_rate: 1.0e-4
  layer_decay: 0.9
  schedule: constant
  warmup_steps: 3327 # an epoch
  decay_epochs: [2, 3]
  decay_factor: 0.1
