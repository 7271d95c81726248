# MCAN at twice the paper's width.
format_version: 2
extends: mcan-small
model:
  width: 1024
  ffn: 4096
  fused_width: 2048
optimizer:
  learning_rate: 5.0e-5
