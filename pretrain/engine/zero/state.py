"""The fp32 weights and the optimizer's state by parameter name, however ZeRO has split them up."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from pretrain.engine.ranks import Ranks
from pretrain.engine.run.checkpoints import LossScale
from pretrain.engine.zero.flat_step import FlatParameters
from pretrain.engine.zero.quiet_deepspeed import deepspeed


class ZeroState:
    """Reads and writes the training state that DeepSpeed's `engine` has partitioned.

    Every rank must make the same calls. Copies of whole tensors come back on the main rank only.
    """

    def __init__(self, engine: Any, optimizer: Optimizer, ranks: Ranks) -> None:
        self._engine, self._optimizer, self._ranks = engine, optimizer, ranks
        self._stage: int = engine.zero_optimization_stage()
        self._parameters: dict[str, Any] = dict(engine.module.named_parameters())
        self._flat = engine.module if isinstance(engine.module, FlatParameters) else None

    def gather(self, key: str | None = None) -> dict[str, Tensor]:
        """Copy the optimizer's state `key` to the host, or without one the fp32 weights."""
        if key:
            self._link_optimizer_state()
        wholes: Iterable[tuple[str, Tensor]] = (
            (name, self._whole(parameter, key)) for name, parameter in self._parameters.items()
        )
        if self._flat:
            wholes = self._flat.split([whole for _, whole in wholes]).items()
        # From a GPU they go to pinned memory, with one wait for them all.
        tensors = {
            name: whole.detach().to("cpu", copy=True, non_blocking=True)
            for name, whole in wholes
            if self._ranks.is_main
        }
        torch.get_device_module(self._ranks.device).synchronize()
        return tensors

    @torch.no_grad()
    def scatter(self, values: Mapping[str, Tensor], key: str | None = None) -> None:
        """Set the optimizer's state `key`, or without one the fp32 weights."""
        if key:
            self._link_optimizer_state()
        if self._flat:
            values = dict(zip(self._parameters, self._flat.join(values), strict=True))
        for name, parameter in self._parameters.items():
            whole = values[name]
            if self._stage == 0:
                (self._optimizer.state[parameter][key] if key else parameter).copy_(whole)
            elif self._stage == 3:
                # DeepSpeed's setter for whole tensors fails unless the ranks divide them evenly.
                padded = F.pad(whole.flatten(), (0, -whole.numel() % self._ranks.count))
                share = padded.chunk(self._ranks.count)[self._ranks.rank]
                if key:
                    deepspeed.utils.safe_set_local_optimizer_state(parameter, share, key)
                else:
                    deepspeed.utils.safe_set_local_fp32_param(parameter, share)
            elif key:
                deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)
            else:
                deepspeed.utils.safe_set_full_fp32_param(parameter, whole)

    def optimizer_keys(self) -> tuple[list[str], dict[str, float]]:
        """The states that have a value per weight (Adam's moments), and the counters (its `step`)."""
        state: dict[str, Tensor] = next(iter(self._optimizer.state.values()), {})
        counters = {key: float(value) for key, value in state.items() if value.ndim == 0}
        if state and (groups := self._counting_groups()):
            counters["step"] = float(groups[0]["step"])
        return [key for key in state if key not in counters], counters

    def create_optimizer_state(self, keys: list[str], counters: Mapping[str, float]) -> None:
        """Make room for `scatter`. An optimizer would only do so in its first step."""
        if not keys:
            return
        for group in self._counting_groups():
            group["step"] = int(counters["step"])
        if self._stage == 3:
            masters = self._engine.optimizer.fp32_partitioned_groups_flat
        else:
            masters = [master for group in self._optimizer.param_groups for master in group["params"]]
        for master in masters:
            counter_device = master.device if self._optimizer.defaults.get("fused") else "cpu"
            self._optimizer.state[master] = {
                **{key: torch.tensor(value, device=counter_device) for key, value in counters.items()},
                **{key: torch.zeros_like(master) for key in keys},
            }

    @property
    def loss_scale(self) -> LossScale | None:
        """The state of fp16's loss scaling. Stage 0 scales through torch, the others through DeepSpeed."""
        if scaler := self._engine.torch_autocast_z0_gradscaler:
            return LossScale(scaler.get_scale(), scaler.state_dict()["_growth_tracker"], hysteresis=None)
        if not self._engine.fp16_enabled():
            return None
        scaler = self._engine.optimizer.loss_scaler
        steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return LossScale(float(scaler.cur_scale), steps, scaler.cur_hysteresis)

    @loss_scale.setter
    def loss_scale(self, saved: LossScale) -> None:
        if scaler := self._engine.torch_autocast_z0_gradscaler:
            steps = saved.steps_since_overflow % scaler.get_growth_interval()
            scaler.load_state_dict({**scaler.state_dict(), "scale": saved.scale, "_growth_tracker": steps})
        elif self._engine.fp16_enabled():
            scaler = self._engine.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_hysteresis = saved.scale, saved.hysteresis or scaler.delayed_shift
            scaler.last_overflow_iter = scaler.cur_iter - saved.steps_since_overflow - 1

    def can_lower_loss_scale(self) -> bool:
        if not (scaling := self.loss_scale):
            return False
        return scaling.scale > (self._engine.optimizer.loss_scaler.min_scale if self._stage else 1)

    def _counting_groups(self) -> list[dict[str, Any]]:
        """The parameter groups that count their own steps, as those of apex's FusedAdam do."""
        return [group for group in self._optimizer.param_groups if "step" in group]

    def _link_optimizer_state(self) -> None:
        """Tie parameters to their state anew. DeepSpeed does so once, when only the first group has any."""
        if self._stage in (1, 2):
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _whole(self, parameter: Tensor, key: str | None) -> Tensor:
        if self._stage == 0:
            return self._optimizer.state[parameter][key] if key else parameter
        if key:
            return deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        return deepspeed.utils.safe_get_full_fp32_param(parameter)
