# For hours on a CPU or minutes on a GPU. The text stream is all of MiniLM.
format_version: 2
model:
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
objectives:
  weights: {contrastive: 1}
train:
  steps: 10000
  batch_size: 64
  log_every: 20
  checkpoint_every: 500
optimizer:
  learning_rate: 3.0e-4
  warmup_steps: 500
