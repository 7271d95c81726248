"""The record of a run: a line of metrics.jsonl per step, dashboards, and progress on standard error."""

import json
import logging
import math
from codecs import BOM_UTF8
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch

from pretrain.common.errors import first_few
from pretrain.common.files import atomic_write, sync, writing
from pretrain.engine.metrics.dashboards import dashboards
from pretrain.engine.metrics.epochs import Epochs, EpochTallies
from pretrain.engine.metrics.speed import Health, HealthMeter
from pretrain.engine.run.folder import METRICS_FILE, Run
from pretrain.engine.run.lease import Lease
from pretrain.engine.totals import figures
from pretrain.engine.zero.step import StepResult, ZeroEngine


def truncate_metrics(path: Path, first_step: int) -> None:
    """Keep the record of every step before `first_step`, whatever stands between them, and nothing else."""
    path.touch()
    damaged = []
    with atomic_write(path) as temporary, temporary.open("wb") as kept, path.open("rb") as file:
        for number, line in enumerate(file, 1):
            record = line.removeprefix(BOM_UTF8).strip()
            try:
                if json.loads(record)["step"] < first_step:
                    kept.write(record + b"\n")
            except (ValueError, TypeError, KeyError, RecursionError):
                if record and line.endswith(b"\n"):  # a kill leaves the last line unfinished
                    damaged.append(number)
    if damaged:
        log.warning("%s: dropping what is not the record of a step: line %s", path, first_few(damaged))


log = logging.getLogger(__name__)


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
    """A run's logger. Steps wait on the device until `flush`, which all ranks must call at the same step."""

    def __init__(self, run: Run, engine: ZeroEngine, claim: Lease) -> None:
        self._task, self._ranks, self._claim = engine.task, engine.ranks, claim
        epochs = Epochs(len(self._task.batches), run.recipe.train.batch_size)
        self._last_step = run.recipe.train.last_step(epochs.samples)
        self._path = run.folder / METRICS_FILE
        self._pending: dict[int, StepResult] = {}
        self._told_of_loss_scale = False
        self._opened = ExitStack()
        if self._ranks.is_main:
            truncate_metrics(self._path, run.first_step)
            self._tallies = EpochTallies(self._task.tallies, epochs, self._path)
            self._show = self._opened.enter_context(dashboards(run))
        self.health = HealthMeter(engine, run.recipe.train)
        self._bar = self._ranks.progress_bar(self._last_step, "step", initial=run.progress.step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._opened.close()

    def add(self, step: int, result: StepResult) -> None:
        self._pending[step] = result
        self._bar.update()

    def flush(self, validation: dict[str, float] | None = None, *, durably: bool = False) -> None:
        """`durably` before a checkpoint, whose steps will not be logged again."""
        pending, self._pending = self._pending, {}
        totals = self._ranks.sum(torch.stack([result.totals for result in pending.values()])).cpu()
        health = self.health.read(len(pending), steps_left=self._last_step - max(pending))
        if not self._ranks.is_main:
            return
        records: list[dict[str, Any]] = [
            {
                "step": step,
                **figures(step_totals, self._task.weights, self._task.tallies),
                "learning_rate": self._task.schedule(step),
                "gradient_norm": result.gradient_norm,
                **({"skipped": True} if result.skipped else {}),
            }
            for (step, result), step_totals in zip(pending.items(), totals.tolist(), strict=True)
        ]
        for record in records:
            self._tallies.add(record)
        last = records[-1]
        last |= health._asdict() | {f"validation_{key}": value for key, value in (validation or {}).items()}

        self._claim.check()
        means = figures(totals.sum(0).tolist(), self._task.weights, self._task.tallies)
        scalars = {key: value for key, value in (last | means).items() if key not in ("step", "skipped")}
        with writing(self._path):
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(map(_json_line, records))
            if durably:
                sync(self._path)
        self._show(last["step"], scalars)
        self._report(last["step"], means, health, validation)
        self._report_skips({step: result for step, result in pending.items() if result.skipped})

    def _report_skips(self, skipped: dict[int, StepResult]) -> None:
        harmless = [step for step, result in skipped.items() if result.finding_loss_scale]
        if harmless and not self._told_of_loss_scale:
            self._told_of_loss_scale = True
            log.info(
                f"step {harmless[0]} was skipped while fp16 finds its loss scale, and a few more may be;"
                f" that is usual, and {METRICS_FILE} marks each"
            )
        if others := [step for step in skipped if step not in harmless]:
            log.warning("skipped for a loss or a gradient that was not finite: step %s", first_few(others))

    def _report(
        self, step: int, means: dict[str, float], health: Health, validation: dict[str, float] | None
    ) -> None:
        if self._bar.disable:
            log.info("step %d/%d  %s  %s", step, self._last_step, _shown(means), health)
        else:
            self._bar.set_postfix_str(f"loss {means['loss']:.4f}, MFU {health.mfu:.0%}", refresh=False)
        if validation:
            log.info("step %d validation  %s", step, _shown(validation))
