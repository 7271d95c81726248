"""Pretraining of a two-stream vision-language Transformer. See docs/architecture.md."""
