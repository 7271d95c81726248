# Retrieval for the pretraining recipe `small`.
format_version: 1
model: # used without --init only, apart from dropout and max_tokens
  text_checkpoint: sentence-transformers/all-MiniLM-L6-v2
  text_init: all
  text_layers: 6
  text_width: 384
  text_heads: 12
  text_ffn: 1536
  visual_layers: 2
  visual_width: 384
  visual_heads: 6
  visual_ffn: 384
  co_width: 384
  co_heads: 6
  init_scale: fan_in
ranking:
  loss: softmax
train:
  epochs: 8
  batch_size: 32
  checkpoint_every: 500
optimizer:
  learning_rate: 1.0e-4
  schedule: constant
  warmup_steps: 50
  decay_epochs: [6]
