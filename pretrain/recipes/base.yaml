# ERNIE-ViL base, the paper's first stage: 700,000 steps of 512 pairs, about 94 epochs of CC and SBU.
# The two count by their sizes: --data.shards cc sbu. `base-in-domain` is the second stage.
format_version: 2
model:
  # The paper's best model starts from ERNIE 2.0 English and its ablation from BERT; both fit here.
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
  max_tokens: 36
  dropout: 0.1
objectives:
  weights: {object: 1, attribute: 1, relationship: 1, token: 1, region: 1, matching: 1}
  node_rate: 0.3
  token_rate: 0.15
  region_rate: 0.15
  negative_rate: 0.5
train:
  steps: 700000
  batch_size: 512
  micro_batch_size: 256
  compile: gpu
optimizer:
  learning_rate: 1.0e-4
  schedule: noam
  warmup_steps: 10000 # the paper does not give its warm-up
  weight_decay: 0.01
  clip_norm: 1.0
