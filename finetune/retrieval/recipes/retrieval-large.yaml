# The paper's Flickr30K recipe for ERNIE-ViL large, with the official code's schedule.
format_version: 2
extends: retrieval-base
model: # used without --init only, apart from dropout and max_tokens
  extends: large
  max_tokens: 48
train:
  micro_batch_size: 4
