"""The public names that a plug-in may import, beside those of finetune.tasks. See docs/extending.md."""

from finetune.batches import ExampleBatches, ImageExamples
from finetune.cli import ModelCommand
from finetune.data import Example, find_examples, fingerprint, split_examples
from finetune.model import ScoreHead, ScoringModel, is_hit
from finetune.predictor import Predictor
from finetune.training import examples_task, fine_tuning_task
from finetune.vqa.models.base import Encoded
from finetune.vqa.models.inputs import pooled
from finetune.vqa.models.words import WordModel, WordModelConfig
from pretrain.common.accuracy import accuracy
from pretrain.common.errors import InputError
from pretrain.common.tensors import require_finite
from pretrain.corpora.tables import read_table
from pretrain.engine.task import Term
from pretrain.inference.loop import map_examples
from pretrain.inference.outputs import write_table
from pretrain.objectives.extra import Objective
from pretrain.recipes.start import start_model
from pretrain.regions.extractor import Extractor
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.resolver import ImageResolver as ImageFinder

__all__ = [
    "Encoded",
    "Example",
    "ExampleBatches",
    "Extractor",
    "ExtractorInfo",
    "ImageExamples",
    "ImageFinder",
    "InputError",
    "ModelCommand",
    "Objective",
    "Predictor",
    "Regions",
    "ScoreHead",
    "ScoringModel",
    "Term",
    "WordModel",
    "WordModelConfig",
    "accuracy",
    "examples_task",
    "find_examples",
    "fine_tuning_task",
    "fingerprint",
    "is_hit",
    "map_examples",
    "pooled",
    "read_table",
    "require_finite",
    "split_examples",
    "start_model",
    "write_table",
]
