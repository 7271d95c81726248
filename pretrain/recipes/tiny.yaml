# Learns within minutes on a CPU.
format_version: 2
model:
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
objectives:
  weights: {contrastive: 1}
train:
  steps: 4000
  batch_size: 64
  precision: fp32 # at this width, a CPU's bf16 is slower
  log_every: 20
  checkpoint_every: 500
optimizer:
  learning_rate: 1.0e-3
  warmup_steps: 100
