# AttReg on a trained model (--init). From scratch, add --optimizer.learning_rate 2e-3 --train.epochs 30.
format_version: 2
extends: updn # its model is used without --init only
data:
  min_answer_count: null # keeps the answers of --init
attreg:
  enabled: true
  weight: 5
  key_objects: 4
  min_similarity: 0.6
  attended_percent: 20
train:
  epochs: 10
optimizer:
  learning_rate: 2.0e-5
