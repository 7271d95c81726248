# The paper's VQA recipe for ERNIE-ViL large.
format_version: 2
extends: ernie-vil-base
model: # used without --init only, apart from dropout and max_tokens
  extends: large
train:
  micro_batch_size: 32
