"""Every key of a pretraining recipe."""

from dataclasses import dataclass, field
from pathlib import Path

from pretrain.engine.config import RunRecipe
from pretrain.model.config import ModelConfig
from pretrain.objectives.config import ObjectivesConfig


@dataclass(kw_only=True)
class ShardsConfig:
    shards: list[Path]
    """One shard set or several."""
    allow_other_extractor: bool = False
    """Accept shards from another extractor than the one that the model of `init` was trained on."""


@dataclass(kw_only=True)
class ModelRecipe(RunRecipe):
    init: Path | None = None
    """An exported model to start from. Its architecture replaces the recipe's."""
    model: ModelConfig = field(default_factory=ModelConfig)


@dataclass(kw_only=True)
class PretrainingData(ShardsConfig):
    validation_shards: list[Path] = field(default_factory=list)


@dataclass(kw_only=True)
class PretrainingRecipe(ModelRecipe):
    data: PretrainingData
    objectives: ObjectivesConfig = field(default_factory=ObjectivesConfig)

    free_keys = RunRecipe.free_keys | {"data.shards", "data.validation_shards"}
