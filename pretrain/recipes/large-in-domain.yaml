# The paper's second stage, from a model of `large`: --data.shards coco vg --data.exclude QUESTIONS...
# The paper gives no settings for it, so the weights, the length and the rate are our choices.
format_version: 1
init: ./cc-sbu/model # the first stage's model; --init names another
data:
  weights: [1, 1] # by size, Visual Genome's short phrases would be nine pairs in ten
model:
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
  max_tokens: 36
  dropout: 0.1
objectives:
  weights: {object: 1, attribute: 1, relationship: 1, token: 1, region: 1, matching: 1}
  node_rate: 0.3
  token_rate: 0.15
  region_rate: 0.15
  negative_rate: 0.5
train:
  steps: 50000
  batch_size: 512
  micro_batch_size: 64
  compile: gpu
optimizer:
  learning_rate: 5.0e-5
  schedule: noam
  warmup_steps: 2000
  weight_decay: 0.01
  clip_norm: 1.0
