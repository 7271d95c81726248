"""The entailment task's name and keys. `vil-finetune train --help` imports this, so it avoids torch."""

from dataclasses import dataclass
from pathlib import Path

from finetune.tasks import ModelRecipe, ShardsConfig, TaskSpec


@dataclass(kw_only=True)
class EntailmentData(ShardsConfig):
    table: Path
    """A table of image, hypothesis and label."""
    validation_table: Path | None = None
    """Scored after each epoch, and the best model is kept."""


@dataclass(kw_only=True)
class EntailmentRecipe(ModelRecipe):
    data: EntailmentData
    label_smoothing: float = 0.0

    # The files may move before a resume, since the task fingerprints their content.
    free_keys = ModelRecipe.free_keys | {"data.table", "data.validation_table"}


ENTAILMENT = TaskSpec(
    name="entailment",
    recipes="vil_example",
    schema=EntailmentRecipe,
    build="vil_example.entailment:build_task",
    commands={"evaluate": "vil_example.entailment:evaluate"},
)
