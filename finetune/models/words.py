"""A released import path of finetune.vqa.models.words."""

from finetune.vqa.models.words import WordModel, WordModelConfig

__all__ = ["WordModel", "WordModelConfig"]
