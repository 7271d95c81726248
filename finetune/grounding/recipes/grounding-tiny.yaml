# Grounding for the pretraining recipe `tiny`.
format_version: 1
model: # used without --init only, apart from dropout and max_tokens
  text_checkpoint: sentence-transformers/all-MiniLM-L6-v2
  text_init: words
  text_layers: 2
  text_width: 128
  text_heads: 4
  text_ffn: 256
  visual_layers: 1
  visual_width: 128
  visual_heads: 4
  visual_ffn: 256
  co_width: 256
  co_heads: 4
  init_scale: fan_in
  dropout: 0
  feature_dropout: 0.2
loss: softmax
train:
  epochs: 8
  batch_size: 64
  precision: fp32 # at this width, a CPU's bf16 is slower
  checkpoint_every: 500
optimizer:
  learning_rate: 7.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [5, 7]
  weight_decay: 0.1
  epsilon: 2.0e-5
  decay_factor: 0.25
