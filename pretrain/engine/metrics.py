"""The record of a run: a line of metrics.jsonl per step, TensorBoard, and progress on standard error."""

import json
import logging
import math
import re
import time
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from pretrain.engine.epochs import Epochs, EpochTallies
from pretrain.engine.ranks import Ranks
from pretrain.engine.run import METRICS_FILE, Run
from pretrain.engine.task import Task
from pretrain.engine.totals import figures
from pretrain.engine.zero import StepResult
from pretrain.files import sync

log = logging.getLogger(__name__)

_WHOLE_LINE = re.compile(rb'\{"step": (\d+),.*\}\s*\n')


def truncate_metrics(path: Path, first_step: int) -> None:
    """Drop the steps that a resume will take again, and whatever a crash left after the last whole line."""
    with path.open("a+b") as file:
        file.seek(0)
        kept = 0
        for line in file:
            step = _WHOLE_LINE.fullmatch(line)
            if not step or int(step[1]) >= first_step:
                break
            kept += len(line)
        file.truncate(kept)


def _json_line(record: dict[str, Any]) -> str:
    """Strict JSON has no NaN, and seven digits are all that fp32 holds."""
    for key, value in record.items():
        if isinstance(value, float):
            record[key] = float(f"{value:.7g}") if math.isfinite(value) else None
    return json.dumps(record) + "\n"


def _shown(values: dict[str, float]) -> str:
    parts = []
    for key, value in values.items():
        name, _, kind = key.rpartition("_")
        if name and kind == "loss":
            accuracy = values.get(f"{name}_accuracy")
            parts.append(f"{name} {value:.3f}" + ("" if accuracy is None else f" ({accuracy:.0%})"))
        elif kind != "accuracy" or f"{name}_loss" not in values:
            parts.append(f"{key.replace('_', ' ')} {value:{',' if isinstance(value, int) else '.4f'}}")
    return "  ".join(parts)


class Metrics:
    """Steps wait on the device until `flush`, which every rank must call at the same step."""

    def __init__(self, run: Run, task: Task, last_step: int, ranks: Ranks) -> None:
        self._task, self._ranks, self._last_step = task, ranks, last_step
        self._batch_size = run.recipe.train.batch_size
        self._path = run.folder / METRICS_FILE
        self._pending: dict[int, StepResult] = {}
        self._since = time.perf_counter()
        hidden = None if ranks.is_main else True  # None hides it unless on a terminal
        self._bar = tqdm(total=last_step, initial=run.first_step - 1, unit="step", disable=hidden)
        if ranks.is_main:
            truncate_metrics(self._path, run.first_step)
            self._tallies = EpochTallies(
                task.tallies, Epochs(len(task.batches), self._batch_size), self._path
            )
            self._board = SummaryWriter(run.folder / "tensorboard", purge_step=run.first_step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._ranks.is_main:
            self._board.close()

    def add(self, step: int, result: StepResult) -> None:
        self._pending[step] = result
        self._bar.update()

    def flush(self, validation: dict[str, float] | None = None) -> None:
        pending, self._pending = self._pending, {}
        totals = self._ranks.sum(torch.stack([result.totals for result in pending.values()])).cpu()
        if not self._ranks.is_main:
            return
        norms = torch.stack([result.gradient_norm for result in pending.values()]).tolist()
        records: list[dict[str, Any]] = [
            {
                "step": step,
                **figures(step_totals, self._task.weights, self._task.tallies),
                "learning_rate": self._task.schedule(step),
                "gradient_norm": norm,
                **({"skipped": True} if result.skipped else {}),
            }
            for (step, result), step_totals, norm in zip(pending.items(), totals.tolist(), norms, strict=True)
        ]
        for record in records:
            self._tallies.add(record)
        now = time.perf_counter()
        seconds_per_step, self._since = (now - self._since) / len(records), now
        last = records[-1]
        last["samples_per_second"] = self._batch_size / seconds_per_step
        last |= {f"validation_{key}": value for key, value in (validation or {}).items()}

        means = figures(totals.sum(0).tolist(), self._task.weights, self._task.tallies)
        for key, value in (last | means).items():
            if key not in ("step", "skipped"):
                self._board.add_scalar(key, value, last["step"])
        self._report(last["step"], means, seconds_per_step, validation)
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(map(_json_line, records))

    def sync(self) -> None:
        """Before a checkpoint, whose steps will not be logged again."""
        if self._ranks.is_main:
            sync(self._path)

    def _report(
        self, step: int, means: dict[str, float], seconds_per_step: float, validation: dict[str, float] | None
    ) -> None:
        if self._bar.disable:
            left = tqdm.format_interval(seconds_per_step * (self._last_step - step))
            speed = self._batch_size / seconds_per_step
            log.info(
                "step %d/%d  %s  %.1f samples/s  %s left", step, self._last_step, _shown(means), speed, left
            )
        else:
            self._bar.set_postfix_str(f"loss {means['loss']:.4f}", refresh=False)
        if validation:
            log.info("step %d validation  %s", step, _shown(validation))
