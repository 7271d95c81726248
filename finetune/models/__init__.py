"""The import paths that release 0.1.0 offered for a new VQA model. The code is in finetune.vqa.models."""

from finetune.vqa.models import ARCHITECTURES

__all__ = ["ARCHITECTURES"]
