"""A released import path of finetune.vqa.models.base."""

from finetune.vqa.models.base import Encoded

__all__ = ["Encoded"]
