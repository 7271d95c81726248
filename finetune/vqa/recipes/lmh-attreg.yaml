# AttReg on a model trained with LMH (--init). From scratch, add --optimizer.learning_rate 2e-3.
format_version: 2
extends: updn-attreg
lmh:
  extends: lmh
attreg:
  weight: 0.5
train:
  epochs: 15
optimizer:
  learning_rate: 2.0e-4
