# The paper's Flickr30K recipe for ERNIE-ViL base, with the official code's schedule.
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
  max_tokens: 48
  dropout: 0.1
ranking:
  loss: circle
train:
  epochs: 40
  batch_size: 64 # captions, each with 21 images
  micro_batch_size: 8
optimizer:
  learning_rate: 1.0e-5
  layer_decay: 1.0 # the official recipe for this task has none
  schedule: constant
  warmup_steps: 9060
  decay_epochs: [24, 32]
  decay_factor: 0.1
