# The paper's VCR recipe for ERNIE-ViL large, with the official code's schedule.
format_version: 2
extends: vcr-base
model: # used without --init only, apart from dropout and max_tokens
  extends: large
  max_tokens: 80
train:
  micro_batch_size: 8
