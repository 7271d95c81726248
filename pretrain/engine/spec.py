"""The declaration of a task and of its recipe, which the `train` command reads before it imports torch."""

import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from pretrain.common.errors import InputError
from pretrain.common.migrations import RECIPE_VERSION, rules_of
from pretrain.engine.config import OptimizerConfig, TrainConfig, dotted

if TYPE_CHECKING:
    from pretrain.engine.task import Task
    from pretrain.shards.storage.cache import ShardCache


# DeepSpeed's keys that cannot be passed through, under the recipe's key that sets them.
_OWNED_BY = {
    "train.batch_size": ["train_batch_size", "gradient_accumulation_steps", "data_efficiency*"],
    "train.micro_batch_size": ["train_micro_batch_size_per_gpu"],
    "train.precision": [
        "bf16*",
        "bfloat16*",
        "fp16",
        "fp16.enabled",
        "fp16.loss_scale",
        "torch_autocast*",
        "amp*",
    ],
    "train.zero_stage": ["zero_optimization", "zero_optimization.stage"],
    "train.offload_optimizer": [
        *("zero_optimization.offload_optimizer", "zero_optimization.offload_optimizer.device"),
        *("zero_optimization.offload_optimizer.ratio", "zero_optimization.cpu_offload"),
    ],
    "train.activation_checkpointing": ["activation_checkpointing*"],
    "train.checkpoint_every": ["checkpoint*"],
    "train.wandb_project": ["wandb*"],
    "optimizer.clip_norm": ["gradient_clipping", "zero_optimization.compute_grad_norm"],
    "optimizer.name": ["optimizer*"],
    "optimizer.schedule": ["scheduler*"],
    "the engine itself": [
        *("managed_gradient_accumulation", "gradient_allreduce_op", "sequence_parallel_size"),
        *("tensor_parallel*", "expert_parallel*", "pipeline*"),
    ],
}


@dataclass(kw_only=True)
class TaskRecipe:
    """The settings that every run has. A task adds its own, as fields that become YAML keys and flags."""

    format_version: PositiveInt = RECIPE_VERSION
    out: Path
    """The run's folder. The same command with the same folder resumes."""
    branch_from: Path | None = None
    """Another run's checkpoint. This run takes its step, weights, optimizer state and place in the data."""
    skip_steps: NonNegativeInt = 0
    """For a branch: leave out the samples of this many steps."""
    train: TrainConfig
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    deepspeed: dict[str, Any] = field(default_factory=dict)
    """Further keys of DeepSpeed's configuration, such as --deepspeed.zero_optimization.overlap_comm false."""
    task: str
    """What is trained. By default the task that ships the recipe."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(allow_inf_nan=False)

    free_keys: ClassVar[frozenset[str]] = frozenset(
        {
            *("format_version", "out", "train.steps", "train.epochs", "train.patience"),
            *("train.micro_batch_size", "train.zero_stage", "train.workers"),
            *("train.activation_checkpointing", "train.offload_optimizer", "train.compile", "train.apex_*"),
            *("train.flat_parameters", "train.cuda_graph", "train.filler"),
            *("train.attention_kernel", "train.padded_heads"),
            *("train.checkpoint_*", "train.keep_checkpoints", "train.milestone_every", "train.mirror"),
            *("train.log_every", "train.validate_every", "train.peak_tflops", "train.wandb_project"),
            *("train.max_skipped_steps", "train.max_failed_attempts"),
            *("train.time_limit_minutes", "train.timeout_seconds"),
            *("deepspeed.*_bucket_size", "deepspeed.*.overlap_comm", "deepspeed.*.contiguous_gradients"),
            *("deepspeed.*.reduce_scatter", "deepspeed.*.stage3_*", "deepspeed.*.offload_*"),
            *("deepspeed.comms_logger.*", "deepspeed.flops_profiler.*", "deepspeed.timers.*"),
            *("deepspeed.*_breakdown", "deepspeed.steps_per_print"),
        }
    )
    """Patterns for what may differ on a resume. Paths of data belong here, as its content is compared."""
    origin_keys: ClassVar[tuple[str, ...]] = ("init", "branch_from")
    """Folders that only the start reads, where a recipe has them. They are compared by their weights."""

    def check(self) -> None:
        """Refuse settings that conflict. This is not `__post_init__`, which a subclass may well replace."""
        if self.skip_steps and not self.branch_from:
            raise InputError("skip_steps needs branch_from, the checkpoint after which to skip")
        if self.train.apex_adam and self.optimizer.name != "adamw":
            raise InputError(f"train.apex_adam replaces adamw, not {self.optimizer.name}")
        for key, _ in dotted(self.deepspeed):
            for owner, patterns in _OWNED_BY.items():
                if any(fnmatchcase(key, pattern) for pattern in patterns):
                    raise InputError(f"deepspeed.{key}: cannot be passed through, as {owner} decides it")

    @classmethod
    def schema_for(cls, settings: Mapping[str, Any]) -> type[Self]:
        """The subclass that has all the keys, where some of the dotted `settings` decide the others."""
        return cls

    def resolved(self, flags: Collection[str]) -> Self:
        """The recipe as the run records it, with what its files dictate. `flags` were given by hand."""
        return self

    def node_cache(self) -> "ShardCache | None":
        """The cache that the run's data goes through on this machine, if there is one."""
        return None


@dataclass(frozen=True)
class TaskSpec:
    """A kind of training, such as pretraining or VQA. Its functions are named, and imported on use."""

    name: str
    """The `task` of its recipes and runs, and the `kind` of its models."""
    recipes: str
    """The package that holds its shipped YAML recipes."""
    schema: type[TaskRecipe]
    build: str
    """`module:function`, which takes the recipe and the `Run`, and returns the `Task`."""
    commands: Mapping[str, str] = field(default_factory=dict)
    """For `evaluate`, `predict` or `ask`, the `module:function` that takes its name and its arguments."""

    def build_task(self, recipe: TaskRecipe, run: object) -> "Task":
        with rules_of(recipe.format_version):
            return pkgutil.resolve_name(self.build)(recipe, run)
