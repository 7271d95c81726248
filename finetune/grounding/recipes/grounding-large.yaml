# The paper's RefCOCO+ recipe for ERNIE-ViL large, with the official code's schedule.
format_version: 2
extends: grounding-base
model: # used without --init only, apart from dropout and max_tokens
  extends: large
  max_tokens: 80
