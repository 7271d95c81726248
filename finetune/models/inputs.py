"""A released import path of finetune.vqa.models.inputs."""

from finetune.vqa.models.inputs import pooled

__all__ = ["pooled"]
