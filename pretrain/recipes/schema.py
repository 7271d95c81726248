"""Every key of a pretraining recipe."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass, replace
from keyword import iskeyword
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from pretrain.common import plugins
from pretrain.common.environment import Launch
from pretrain.common.errors import InputError, refuse_url
from pretrain.common.rng import Indices
from pretrain.corpora.rows import TableOptions
from pretrain.engine.run.checkpoints import newest_checkpoint
from pretrain.engine.spec import TaskRecipe, TaskSpec
from pretrain.model.config import ModelConfig
from pretrain.model.metadata import inherited_config
from pretrain.objectives.config import ObjectivesConfig, Weights
from pretrain.shards.damage import DAMAGED_FOLDER, SkipAllowance
from pretrain.shards.exclusion import excluded_images
from pretrain.shards.order import WINDOW_PAIRS, OrderConfig
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver
from pretrain.shards.storage.cache import ShardCache
from pretrain.shards.storage.location import Location, RecipeLocation

EXTRA_OBJECTIVES = "extra_objectives"


@dataclass(kw_only=True)
class ShardsConfig:
    """The `data` section of a recipe that trains on shards. A task adds its own files in a subclass."""

    shards: list[RecipeLocation]
    """One shard set or several: folders, or http, https or s3 URLs."""
    exclude: list[Path] = field(default_factory=list)
    """Lists of images, files of questions or refs, or shard sets, whose images are kept out of training."""
    allow_overlap: bool = False
    """Train though evaluation images may be among the training ones: keep those of the validation data, and
    accept an `exclude` list that matches nothing or is in doubt."""
    max_damaged_images: NonNegativeInt = 0
    """How many images that fail their checksum the whole run may skip."""
    allow_other_extractor: bool = False
    """Accept shards from another extractor than the one that the model of `init` was trained on."""
    cache: str = "auto"
    """A folder on each node's own disk, for copies of any shards. `auto` caches only URLs, in the temporary
    folder, and `none` nothing. $VARIABLES are expanded on each node."""
    cache_gb: PositiveFloat | None = None
    """The most that the cache may hold. By default half of the free space on its disk."""
    encoding: str = "utf-8"
    """The text encoding of the tables and lists."""

    free_keys: ClassVar[frozenset[str]] = frozenset(
        {"data.shards", "data.exclude", "data.max_damaged_images", "data.encoding", "data.cache*"}
    )
    """The keys that may differ on a resume. A task compares the fingerprints of the first two instead."""

    def open(self, run: Path, folders: Sequence[Location] = (), like: Shards | None = None) -> Shards:
        """Open `folders`, by default `shards`, through the cache. Skipped images are listed in `run`."""
        limit = self.max_damaged_images
        # All ranks see one remote store, and it would throttle them if each asked after every shard.
        launch = Launch.from_environment()
        share = slice(launch.rank, None, launch.count)
        allowance = SkipAllowance(limit, run / DAMAGED_FOLDER) if limit else None
        folders, allow_other = folders or self.shards, self.allow_other_extractor
        return Shards(folders, like, allowance, share, self.new_cache(), allow_other_extractor=allow_other)

    def excluded(self, shards: Shards | ImageResolver) -> Indices:
        """The numbers of the images that `exclude` names, and of their copies."""
        return excluded_images(shards, self.exclude, TableOptions.of(self), allow_overlap=self.allow_overlap)

    def new_cache(self) -> ShardCache | None:
        refuse_url("data.cache", self.cache)
        parent = (
            None if self.cache == "auto" else Path(os.path.expandvars(self.cache)).expanduser().absolute()
        )
        limit = None if self.cache_gb is None else int(self.cache_gb * 1e9)
        return None if self.cache == "none" else ShardCache(parent, limit)


@dataclass(kw_only=True)
class ModelRecipe(TaskRecipe):
    """The recipe of a task that trains a `StoredModel` on shards."""

    init: Path | None = None
    """An exported model to start from, as a folder or a hub name. Its architecture replaces the recipe's."""
    model: ModelConfig = field(default_factory=ModelConfig)
    data: ShardsConfig

    free_keys = TaskRecipe.free_keys | ShardsConfig.free_keys | {"model.text_checkpoint"}

    @property
    def earlier_model(self) -> Path | None:
        """The model whose settings a run with `init` takes: that one, or later its own checkpoint."""
        return self.init and (newest_checkpoint(self.out)[0] or self.init)

    def resolved(self, flags: Collection[str]) -> Self:
        folder = self.earlier_model
        return replace(self, model=inherited_config(self.model, folder, flags=flags)) if folder else self

    def node_cache(self) -> ShardCache | None:
        cache = self.data.new_cache()
        return cache if cache and any(map(cache.serves, self.data.shards)) else None


@dataclass(kw_only=True)
class CaptionsConfig(ShardsConfig):
    """The `data` section of a recipe that trains on the shards' own captions."""

    validation_shards: list[RecipeLocation] = field(default_factory=list)
    """Shard sets to validate on. Their images are kept out of training."""

    def open_validation(self, run: Path, like: Shards) -> Shards | None:
        return self.open(run, self.validation_shards, like) if self.validation_shards else None


@dataclass(kw_only=True)
class PretrainingData(CaptionsConfig):
    """The `data` section of a pretraining recipe."""

    weights: list[PositiveFloat] = field(default_factory=list)
    """For each shard set, its part of the pairs that are trained on. By default, its size."""
    lanes: Literal["auto", 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024] = "auto"
    """A node reads only the blocks of its own lanes. `auto` is one for every 65,536 pairs, up to 128."""
    block_pairs: PositiveInt | None = None
    """Consecutive pairs that stay together in a lane. By default 512, or 4,096 with one lane."""
    window_pairs: PositiveInt = WINDOW_PAIRS
    """Pairs of each set that are shuffled together, in all lanes. A node's cache holds its part of two."""

    @property
    def order(self) -> OrderConfig:
        return OrderConfig(None if self.lanes == "auto" else self.lanes, self.block_pairs, self.window_pairs)

    def __post_init__(self) -> None:
        if self.weights and len(self.weights) != len(self.shards):
            raise ValueError(
                f"{len(self.weights)} weights for {len(self.shards)} shard sets; give --data.weights one each"
            )


@dataclass(kw_only=True)
class PretrainingRecipe(ModelRecipe):
    """The recipe of `vil-pretrain train`."""

    data: PretrainingData
    objectives: ObjectivesConfig = field(default_factory=ObjectivesConfig)

    free_keys = ModelRecipe.free_keys | {"data.validation_shards"}

    @classmethod
    def schema_for(cls, settings: Mapping[str, Any]) -> Any:
        """Extend this class with a section for each plug-in objective that `settings` name."""
        names = sorted({key.split(".")[1] for key in settings if key.startswith(f"{EXTRA_OBJECTIVES}.")})
        if not names:
            return cls
        sections = make_dataclass("ExtraObjectives", [(name, _objective_section(name)) for name in names])
        return make_dataclass(cls.__name__, [(EXTRA_OBJECTIVES, sections)], bases=(cls,), kw_only=True)


def _objective_section(name: str) -> type:
    objective = plugins.load("objective", name, plugins.with_plugins("objectives", {}))
    if not name.isidentifier() or iskeyword(name) or hasattr(Weights, name):
        raise InputError(
            f"the objective {name!r} needs another name: an identifier that no built-in loss has"
        )
    return make_dataclass(name, [("weight", PositiveFloat)], bases=(objective.settings_type,), kw_only=True)


PRETRAINING = TaskSpec("pretraining", "pretrain.recipes", PretrainingRecipe, "pretrain.task:pretraining_task")
