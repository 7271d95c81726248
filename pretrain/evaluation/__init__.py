"""What a pretrained model has learnt, beyond its losses. docs/evaluation.md defines each figure."""
