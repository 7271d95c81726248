"""The entailment task's name, keys and flags. --help imports this, so it avoids torch."""

from dataclasses import dataclass
from pathlib import Path

from finetune.tasks import ExamplesData, ModelRecipe, TaskSpec, add_examples_flags


@dataclass(kw_only=True)
class EntailmentData(ExamplesData):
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


def table_flags(parser):
    """Label each hypothesis of a table: `evaluate` gives the accuracy, and `predict` writes the labels."""
    add_examples_flags(parser, "--table", "of image, hypothesis and label")


def ask_flags(parser):
    """The probability of each label, for one hypothesis about an image."""
    parser.add_argument("hypothesis")


ENTAILMENT = TaskSpec(
    name="entailment",
    recipes="vil_example",
    schema=EntailmentRecipe,
    build="vil_example.entailment:build_task",
    predictor="vil_example.entailment:EntailmentPredictor",
    flags={"evaluate": table_flags, "predict": table_flags, "ask": ask_flags},
)
