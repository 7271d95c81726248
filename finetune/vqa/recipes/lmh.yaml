# updn under the learned mixin with its entropy term.
format_version: 2
extends: updn
lmh:
  enabled: true
  entropy_weight: 0.36
train:
  epochs: 15
