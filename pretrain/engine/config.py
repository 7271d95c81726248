"""The parts of a recipe that every run has."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from pretrain.engine.optimizer_config import OptimizerConfig

RECIPE_VERSION = 1
_MAX_SECTION_DEPTH = 3  # YAML's aliases can nest without end

Precision = Literal["fp32", "bf16", "fp16"]


@dataclass
class TrainConfig:
    steps: PositiveInt | None = None
    """The length of the run in optimizer steps. It wins over `epochs`."""
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt = 512
    """Samples per optimizer step, over all ranks."""
    micro_batch_size: PositiveInt = 64
    """The most samples that a rank holds at once. Accumulation makes up the rest."""
    zero_stage: Literal["auto", 0, 1, 2, 3] = "auto"
    """`auto` is 1, or 0 for a single CPU process."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    workers: NonNegativeInt | None = None
    """Loader processes per rank; by default up to 4 on a GPU and none on a CPU."""
    log_every: PositiveInt = 50
    checkpoint_every: PositiveInt = 2000
    keep_checkpoints: PositiveInt = 2
    validate_every: PositiveInt | None = None
    """Steps between passes over the validation data, if there is any; by default an epoch."""
    patience: PositiveInt | None = None
    """Where the best model is kept: stop after this many validations in a row that did not beat it."""
    max_skipped_steps: PositiveInt = 10
    """The run stops after this many steps in a row with a gradient that is not finite."""

    def __post_init__(self) -> None:
        if self.steps is None and self.epochs is None:
            raise ValueError("give the length of the run, as steps or as epochs")


@dataclass(kw_only=True)
class RunRecipe:
    format_version: PositiveInt = RECIPE_VERSION
    out: Path
    """The run's folder. The same command with the same folder resumes."""
    train: TrainConfig
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(allow_inf_nan=False)

    free_keys: ClassVar[frozenset[str]] = frozenset(
        {
            *("format_version", "out", "train.steps", "train.epochs", "train.micro_batch_size"),
            *("train.zero_stage", "train.workers", "train.log_every", "train.checkpoint_every"),
            *("train.keep_checkpoints", "train.validate_every", "train.max_skipped_steps"),
            "train.patience",
        }
    )
    """May differ on a resume. The paths of data belong here, as its content is compared instead."""


def dotted(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (dotted key, value) pairs."""
    for key, value in settings.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_SECTION_DEPTH:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
