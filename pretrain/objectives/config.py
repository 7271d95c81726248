"""The `objectives` section of a recipe. The defaults are the paper's."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeFloat

Share = Annotated[float, Field(ge=0, le=1)]
GroupSize = Annotated[int, Field(ge=2, le=4096)]

NODE_KINDS = ("object", "attribute", "relationship")
TEXT_OBJECTIVES = (*NODE_KINDS, "token")


@dataclass
class Weights:
    """The weight of each objective's mean loss in the total. A weight of 0 also turns its masking off."""

    object: NonNegativeFloat = 1.0
    attribute: NonNegativeFloat = 1.0
    relationship: NonNegativeFloat = 1.0
    token: NonNegativeFloat = 1.0
    region: NonNegativeFloat = 1.0
    matching: NonNegativeFloat = 1.0
    contrastive: NonNegativeFloat = 0.0
    """Not the paper's. Above 0, the model also learns a vector for an image alone and for a text alone."""

    def __post_init__(self) -> None:
        if not any(vars(self).values()):
            raise ValueError("every weight is 0, which leaves nothing to learn")


@dataclass
class ObjectivesConfig:
    """The objectives' weights, and how much is masked, mismatched and contrasted."""

    weights: Weights = field(default_factory=Weights)
    # Above 0.38, too few relationships keep both their objects to be chosen at the same rate.
    node_rate: Annotated[float, Field(ge=0, le=0.38)] = 0.3
    """The share of each kind of scene-graph node that is predicted; at most 0.38."""
    token_rate: Share = 0.15
    """The share of the remaining tokens that is predicted."""
    region_rate: Share = 0.15
    negative_rate: Share = 0.5
    """The share of pairs that get another image's caption."""
    group_size: GroupSize = 64
    """The most pairs that the contrastive loss compares. A micro-batch must hold such a group."""

    def __post_init__(self) -> None:
        if self.weights.contrastive and self.negative_rate > 0.5:
            raise ValueError("with the contrastive objective, negative_rate is at most 0.5")

    def rate(self, objective: str) -> float:
        """The share that `objective` masks or mismatches, or 0 if it is off."""
        rates = {"token": self.token_rate, "region": self.region_rate, "matching": self.negative_rate}
        return rates.get(objective, self.node_rate) if getattr(self.weights, objective) else 0.0
