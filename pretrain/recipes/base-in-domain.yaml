# The paper's second stage, from a model of `base`: --data.shards coco vg --data.exclude QUESTIONS...
# The paper gives no settings for it, so the weights, the length and the rate are our choices.
format_version: 2
extends: base
init: ./cc-sbu/model # the first stage's model; --init names another
data:
  exclude: ??? # COCO and Visual Genome hold the test images of VQA, RefCOCO and COCO retrieval
  weights: [1, 1] # by size, Visual Genome's short phrases would be nine pairs in ten
train:
  steps: 50000
optimizer:
  learning_rate: 5.0e-5
  warmup_steps: 2000
