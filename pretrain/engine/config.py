"""The `train` and `optimizer` sections, which every recipe has, and settings by their dotted keys."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from pretrain.common.errors import InputError
from pretrain.shards.storage.location import RecipeBucket

Beta = Annotated[float, Field(ge=0, lt=1)]
_MAX_SECTION_DEPTH = 3  # YAML's aliases can nest without end

Precision = Literal["fp32", "bf16", "fp16"]
FastPath = Literal["auto", "always", "never"]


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


@dataclass(frozen=True)
class RunLength:
    """A run's length, and its epochs. Both count from 1, and a step belongs to its first sample's epoch."""

    steps: int
    batch_size: int
    samples_per_epoch: int

    @property
    def epochs(self) -> float:
        return self.steps * self.batch_size / self.samples_per_epoch

    def epoch_of(self, step: int) -> int:
        return 1 + (step - 1) * self.batch_size // self.samples_per_epoch

    def ends_epoch(self, step: int) -> bool:
        return self.epoch_of(step + 1) > self.epoch_of(step)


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

    def length(self, samples_per_epoch: int) -> RunLength:
        steps = self.steps or math.ceil((self.epochs or 0) * samples_per_epoch / self.batch_size)
        return RunLength(steps, self.batch_size, samples_per_epoch)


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
