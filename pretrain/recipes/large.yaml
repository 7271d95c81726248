# ERNIE-ViL large, the paper's first stage: 700,000 steps of 512 pairs, about 94 epochs of CC and SBU.
# The two count by their sizes: --data.shards cc sbu. `large-in-domain` is the second stage.
format_version: 2
extends: base
model:
  text_checkpoint: google-bert/bert-large-uncased
  text_layers: 24
  text_width: 1024
  text_heads: 16
  text_ffn: 4096
  visual_heads: 16
  visual_ffn: 4096
  co_heads: 16
train:
  micro_batch_size: 64
