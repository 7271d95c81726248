"""Evaluating a pretrained model beyond its losses. docs/evaluation.md defines each metric."""
