"""Shipped fine-tuning recipes, and their keys."""
