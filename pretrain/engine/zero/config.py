"""DeepSpeed's configuration: what follows from the recipe, and what the user passes through."""

from typing import Any

from pretrain.common.errors import InputError, did_you_mean
from pretrain.common.files import validating
from pretrain.engine.config import dotted, set_dotted
from pretrain.engine.parallel import ParallelConfig
from pretrain.engine.zero.quiet_deepspeed import deepspeed

# DeepSpeed's default of 5e8 elements allocates 2 GB twice, for a model that is smaller than one bucket.
BUCKET_ELEMENTS = 30_000_000


def deepspeed_config(
    parallel: ParallelConfig, clip_norm: float, parameter_count: int, passed_through: dict[str, Any]
) -> dict[str, Any]:
    bucket = min(BUCKET_ELEMENTS, parameter_count)
    zero: dict[str, Any] = {
        "stage": parallel.stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": 2 * bucket,
    }
    if parallel.stage in (1, 2):
        zero |= {"parameter_alignment": True, "overlap_comm": parallel.overlap}
    if parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed wants it, but only for its own statistics
        "gradient_accumulation_steps": parallel.accumulation,
        "gradient_clipping": clip_norm if parallel.stage else 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the device twice a pass
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's is fused on a CPU too, and needs no compiler
        "zero_optimization": zero,
        **_precision_section(parallel),
    }
    for key, value in dotted(passed_through):
        set_dotted(config, key, value)
    if passed_through:
        _check(config, passed_through)
    return config


def _precision_section(parallel: ParallelConfig) -> dict[str, Any]:
    if parallel.precision == "fp32":
        return {}
    if parallel.stage == 0:
        # Autocast keeps the weights in fp32. DeepSpeed's own stage-0 wrapper starts with a stray
        # Adam step, and waits for the device once per parameter.
        dtype = {"bf16": "bfloat16", "fp16": "float16"}[parallel.precision]
        return {"torch_autocast": {"enabled": True, "dtype": dtype}}
    if parallel.precision == "bf16":
        return {"bf16": {"enabled": True, "check_grad_overflow": True}}
    return {"fp16": {"enabled": True}}


class _NotingLookups(dict[str, Any]):
    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.looked_up: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.looked_up.add(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self.looked_up.add(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return super().__getitem__(key)


def _check(config: dict[str, Any], passed_through: dict[str, Any]) -> None:
    """Refuse bad keys. DeepSpeed checks most sections, but ignores a top-level key that it does not know."""
    noting = _NotingLookups(config)
    with validating("the recipe's deepspeed section"):
        try:
            deepspeed.DeepSpeedConfig(noting)
        except Exception as error:
            if hasattr(error, "errors"):
                raise
            raise InputError(f"the recipe's deepspeed section: {error}") from error
    for key in passed_through:
        if key not in noting.looked_up:
            raise InputError(
                f"deepspeed.{key}: DeepSpeed has no such key{did_you_mean(key, noting.looked_up)}"
            )
