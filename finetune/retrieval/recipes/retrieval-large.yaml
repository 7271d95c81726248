# The paper's Flickr30K recipe for ERNIE-ViL large, with the official code's schedule.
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
  max_tokens: 48
  dropout: 0.1
ranking:
  loss: circle
train:
  epochs: 40
  batch_size: 64 # captions, each with 21 images
  micro_batch_size: 4
optimizer:
  learning_rate: 1.0e-5
  layer_decay: 1.0 # the official recipe for this task has none
  schedule: constant
  warmup_steps: 9060
  decay_epochs: [24, 32]
  decay_factor: 0.1
