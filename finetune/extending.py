"""The public names that a plug-in may import, beside the three of finetune.tasks. See docs/extending.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from finetune.examples import ImageExamples, ImageFinder, fingerprint
from finetune.inference import map_examples
from finetune.running import Model, model_and_shards, report_figures, running
from finetune.scoring import ScoreHead, ScoringModel
from finetune.training import fine_tuning_task
from finetune.vqa.models.base import Encoded
from finetune.vqa.models.inputs import pooled
from finetune.vqa.models.words import WordModel, WordModelConfig
from pretrain.commands.shared import add_model_and_shards
from pretrain.common.commandline import Parser
from pretrain.common.errors import InputError
from pretrain.common.tensors import require_finite
from pretrain.corpora.columns import add_table_flags
from pretrain.corpora.tables import read_table
from pretrain.engine.ranks import Ranks
from pretrain.engine.task import Term
from pretrain.objectives.extra import Objective
from pretrain.recipes.start import start_model
from pretrain.regions.extractor import Extractor
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.reader import Shards

__all__ = [
    "Encoded",
    "Extractor",
    "ExtractorInfo",
    "ImageExamples",
    "ImageFinder",
    "InputError",
    "ModelCommand",
    "Objective",
    "Regions",
    "ScoreHead",
    "ScoringModel",
    "Term",
    "WordModel",
    "WordModelConfig",
    "fine_tuning_task",
    "fingerprint",
    "map_examples",
    "pooled",
    "read_table",
    "require_finite",
    "start_model",
]


class ModelCommand(Parser):
    """The argument parser of a command that runs a model over shards, with the flags that all those have."""

    def __init__(self, program: str, about: str) -> None:
        super().__init__(program, about)
        add_model_and_shards(self)
        add_table_flags(self)
        self.add_argument("--json", action="store_true")

    @contextmanager
    def running(
        self, model_class: type[Model], arguments: list[str]
    ) -> Iterator[tuple[Any, Model, Shards, Ranks]]:
        """The parsed flags, the model on this rank's device, the shards, and any launcher's ranks."""
        self._options = self.parse_args(arguments)
        model, shards = model_and_shards(model_class, self._options)
        with running(model) as self._ranks:
            yield self._options, model, shards, self._ranks

    def report(self, figures: dict[str, Any]) -> None:
        """While running: print `figures` once, and keep them for the report of the model's run."""
        report_figures(figures, self._options, self._ranks)
