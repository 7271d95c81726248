"""The optimizer's part of a recipe."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

Beta = Annotated[float, Field(ge=0, lt=1)]


@dataclass
class OptimizerConfig:
    name: Literal["adamw", "adamax", "adadelta"] = "adamw"
    """`adamw` without weight decay is Adam."""
    learning_rate: PositiveFloat = 1e-4
    """The peak, reached at the end of the warm-up."""
    schedule: Literal["noam", "constant"] = "noam"
    """After the warm-up, `noam` falls with the square root of the step."""
    warmup_steps: NonNegativeInt = 10_000
    warmup_epochs: NonNegativeInt = 0
    """A warm-up in stairs: with 3, the first epochs run at 1/4, 2/4 and 3/4 of the rate."""
    decay_epochs: list[PositiveFloat] = field(default_factory=list)
    """After each of these epochs, the rate is multiplied by `decay_factor`."""
    decay_factor: PositiveFloat = 0.1
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """For ERNIE-ViL: each layer learns at this share of the rate of the one above it. Heads get all of it."""
    beta1: Beta = 0.9
    beta2: Beta = 0.98
    """For `adadelta`, its rho."""
    epsilon: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.01
    """Biases and LayerNorm are exempt."""
    clip_norm: NonNegativeFloat = 1.0
    """The limit on the global gradient norm; 0 for none."""

    def __post_init__(self) -> None:
        if self.schedule == "noam" and not self.warmup_steps:
            raise ValueError("the noam schedule needs warmup_steps")
