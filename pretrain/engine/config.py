"""The parts of a recipe that every run has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pretrain.common.errors import InputError
from pretrain.common.migrations import RECIPE_VERSION
from pretrain.shards.storage.location import RecipeBucket

Beta = Annotated[float, Field(ge=0, lt=1)]
_MAX_SECTION_DEPTH = 3  # YAML's aliases can nest without end

Precision = Literal["fp32", "bf16", "fp16"]
FastPath = Literal["auto", "always", "never"]

_APEX_EXTENSIONS = {"apex_adam": "amp_C", "apex_layer_norm": "fused_layer_norm_cuda"}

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


@dataclass
class OptimizerConfig:
    """The `optimizer` section of a recipe: the algorithm, the schedule and the clipping."""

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


@dataclass
class TrainConfig:
    """The `train` section of a recipe: the run's length, batches, precision, checkpoints and fast paths."""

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
    """Loader processes per rank; by default its spare cores, up to 12, on a GPU, and none on a CPU."""
    log_every: PositiveInt = 50
    checkpoint_every: PositiveInt = 50_000
    """Steps between checkpoints. By default `checkpoint_minutes` mostly comes first."""
    checkpoint_minutes: PositiveFloat = 30
    """Also save when this long has passed since the last checkpoint."""
    keep_checkpoints: PositiveInt = 2
    milestone_every: PositiveInt | None = None
    """Steps between checkpoints that are kept for good."""
    mirror: RecipeBucket | None = None
    """An s3:// URL that gets each checkpoint and the model. A run whose folder is gone resumes from it."""
    validate_every: PositiveInt | None = None
    """Steps between passes over the validation data, if there is any; by default an epoch."""
    patience: PositiveInt | None = None
    """Where the best model is kept: stop after this many validations in a row that did not beat it."""
    max_skipped_steps: PositiveInt = 10
    """The run stops after this many steps in a row with a loss or a gradient that is not finite."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and stop this long after the command began."""
    timeout_seconds: PositiveInt = 480
    """All ranks end when one has made no progress for this long."""
    max_failed_attempts: PositiveInt = 3
    """A Slurm job is not requeued after this many attempts in a row without a new checkpoint."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, instead of keeping its activations."""
    offload_optimizer: bool = False
    """Keep and update the fp32 weights and the optimizer's state in the host's memory."""
    compile: Literal["never", "gpu", "always"] = "never"
    """Compile the repeated layers. `gpu` does so where it can: on a GPU, with a C compiler, below ZeRO-3."""
    flat_parameters: FastPath = "auto"
    """Give ZeRO a few flat parameters, and step without a wait. `auto` is on a GPU, by the layout."""
    cuda_graph: FastPath = "auto"
    """Replay the forward and backward pass as one CUDA graph. It needs flat parameters and filler."""
    filler: FastPath = "auto"
    """Fill batches up to a few fixed capacities. `auto` is for a CUDA graph only."""
    attention_kernel: FastPath = "auto"
    """Attend straight from packed rows, in Triton. `auto` is on a GPU, where it times faster."""
    padded_heads: FastPath = "auto"
    """Pad the heads' matrix products to multiples of 8. `auto` is on a GPU."""
    apex_adam: bool = False
    """Use the FusedAdam of NVIDIA's apex for `adamw`."""
    apex_layer_norm: bool = False
    """Use the FusedLayerNorm of NVIDIA's apex. Compiled layers do not call it."""
    peak_tflops: PositiveFloat | None = None
    """What MFU is a share of. By default a known GPU's figure, or else a measured matrix product."""
    wandb_project: str | None = None
    """Also log to this Weights & Biases project."""

    def __post_init__(self) -> None:
        if self.steps is None and self.epochs is None:
            raise ValueError("give the length of the run, as steps or as epochs")
        if self.offload_optimizer and self.zero_stage == 0:
            raise ValueError("offload_optimizer needs a zero_stage of 1, 2 or 3")
        if self.offload_optimizer and self.apex_adam:
            raise ValueError("apex_adam runs on the GPU, and offload_optimizer takes the optimizer off it")
        if self.compile == "always" and self.zero_stage == 3:
            raise ValueError("layers cannot be compiled at zero_stage 3, which gathers weights inside them")

    def last_step(self, samples_per_epoch: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * samples_per_epoch / self.batch_size)


@dataclass(kw_only=True)
class RunRecipe:
    """The settings that every run has, whatever its task."""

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


def check_apex(config: TrainConfig) -> None:
    """Refuse apex's options where it is not installed with its CUDA extensions."""
    for key, extension in _APEX_EXTENSIONS.items():
        if getattr(config, key) and not (find_spec("apex") and find_spec(extension)):
            raise InputError(
                f"train.{key} needs NVIDIA's apex with its CUDA extensions (PyPI's apex is another project):"
                " git clone https://github.com/NVIDIA/apex &&"
                " APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation ./apex"
            )


def set_dotted(settings: dict[str, Any], key: str, value: Any) -> None:
    """Put `value` at a dotted key of nested settings."""
    *sections, last = key.split(".")
    for part in sections:
        if not isinstance(settings := settings.setdefault(part, {}), dict):
            raise InputError(f"{key}: {part} is given both as a value and as a section")
    settings[last] = value


def dotted(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (dotted key, value) pairs."""
    for key, value in settings.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_SECTION_DEPTH:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
