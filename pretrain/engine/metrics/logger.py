"""The log of a run: a line of metrics.jsonl per step, dashboards, and progress on standard error."""

import json
import logging
import math
from codecs import BOM_UTF8
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pretrain.common.devices import HostCopy
from pretrain.common.errors import first_few
from pretrain.common.files import atomic_write, sync, writing
from pretrain.engine.metrics.dashboards import dashboards
from pretrain.engine.metrics.speed import Speed, SpeedMeter
from pretrain.engine.run.folder import METRICS_FILE, Run, read_metrics
from pretrain.engine.run.lease import Lease
from pretrain.engine.totals import mean_metrics
from pretrain.engine.zero.step import StepResult, ZeroEngine

log = logging.getLogger(__name__)


class _Interval(NamedTuple):
    """The steps of one log line, whose sums over the ranks are on their way to the host."""

    results: dict[int, StepResult]
    seconds: float
    sums: HostCopy
    """The steps' totals, then the ranks' measurements of speed, end to end."""
    validation: dict[str, float]


class MetricsLogger:
    """Logs a run's steps. All ranks must make the same calls, and the main one writes.

    No GPU idles for a log line: its sum over the ranks is queued behind the work at hand, and is written a
    step later, when it has arrived.
    """

    def __init__(self, run: Run, engine: ZeroEngine, lease: Lease) -> None:
        self._task, self._ranks, self._lease = engine.task, engine.ranks, lease
        self._config, self._path = run.recipe.train, run.folder / METRICS_FILE
        self._length = self._config.length(len(self._task.batches))
        self._added: dict[int, StepResult] = {}
        self._reduced: list[_Interval] = []
        self._is_due = self._told_of_loss_scale = False
        self._opened = ExitStack()
        if self._ranks.is_main:
            truncate_metrics(self._path, run.first_step)
            self._counters: Counter[str] = Counter()
            """The task's counters, summed over the epoch so far."""
            for record in read_metrics(run.folder) if self._task.counters else ():
                self._count(record)
            self._show = self._opened.enter_context(dashboards(run))
        self.speed = SpeedMeter(engine, self._config)
        self._bar = self._ranks.progress_bar(self._length.steps, "step", initial=run.progress.step)

    def close(self) -> None:
        self._bar.close()
        self._opened.close()

    def add(self, step: int, result: StepResult) -> None:
        if self._is_due:
            self._reduce()
        self._added[step], self._is_due = result, step % self._config.log_every == 0
        self._bar.update()

    def log(self) -> None:
        """Write the line that was started a step ago, and start one if it is due. Call it once a step."""
        self._write_reduced()
        if self._is_due:
            self._reduce()
        if self._ranks.device.type != "cuda":  # there is nothing to wait for
            self._write_reduced()

    def flush(self, validation: dict[str, float] | None = None) -> None:
        """Write every step now, the last one with the metrics of its `validation`."""
        if self._added:
            self._reduce(validation)
        self._write_reduced()

    def sync(self) -> None:
        """Write every step now, and wait until they are on the disk."""
        self.flush()
        if self._ranks.is_main:
            with writing(self._path):
                sync(self._path)

    def _reduce(self, validation: dict[str, float] | None = None) -> None:
        """Start a line for the steps added since the last, without waiting for the device."""
        results, self._added, self._is_due = self._added, {}, False
        seconds, measurements = self.speed.end_interval()
        own = torch.cat([*(result.totals.flatten() for result in results.values()), measurements.flatten()])
        self._reduced.append(_Interval(results, seconds, HostCopy(self._ranks.sum(own)), validation or {}))

    def _write_reduced(self) -> None:
        intervals, self._reduced = self._reduced, []
        for interval in intervals if self._ranks.is_main else ():
            self._write(interval)

    def _write(self, interval: _Interval) -> None:
        task, results, sums = self._task, interval.results, interval.sums.receive()
        shape = torch.Size([len(results), *results[max(results)].totals.shape])
        totals, measurements = sums[: shape.numel()].view(shape), sums[shape.numel() :]
        steps_left = self._length.steps - max(results)
        speed = self.speed.of(measurements, interval.seconds, len(results), steps_left)
        records: list[dict[str, Any]] = [
            {
                "step": step,
                **mean_metrics(step_totals, task.weights, task.counters),
                "learning_rate": task.schedule(step),
                "gradient_norm": result.gradient_norm,
                **({"skipped": True} if result.skipped else {}),
            }
            for (step, result), step_totals in zip(results.items(), totals.tolist(), strict=True)
        ]
        for record in records:
            if epoch_sums := self._count(record):
                record |= {f"epoch_{name}": total for name, total in epoch_sums.items()}
                shown = ", ".join(f"{name.replace('_', ' ')} {total:,}" for name, total in epoch_sums.items())
                log.info("epoch %d  %s", self._length.epoch_of(record["step"]), shown)
        last = records[-1]
        last |= {key: value for key, value in speed._asdict().items() if value is not None}
        last |= {f"validation_{key}": value for key, value in interval.validation.items()}

        self._lease.check()
        means = mean_metrics(totals.sum(0).tolist(), task.weights, task.counters)
        scalars = {key: value for key, value in (last | means).items() if key not in ("step", "skipped")}
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.writelines(map(_json_line, records))
        self._show(last["step"], scalars)
        self._report(last["step"], means, speed, interval.validation)
        self._report_skips({step: result for step, result in results.items() if result.skipped})

    def _count(self, record: dict[str, Any]) -> Counter[str] | None:
        """Add a step's counters to those of its epoch. Returns their sums, if the step ends it."""
        self._counters.update({name: record.get(name, 0) for name in self._task.counters})
        if not self._length.ends_epoch(record["step"]):
            return None
        sums, self._counters = self._counters, Counter()
        return sums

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

    def _report(self, step: int, means: dict[str, float], speed: Speed, validation: dict[str, float]) -> None:
        if self._bar.disable:
            log.info("step %d/%d  %s  %s", step, self._length.steps, _shown(means), speed)
        else:
            self._bar.set_postfix_str(f"loss {means['loss']:.4f}, MFU {speed.mfu:.0%}", refresh=False)
        if validation:
            log.info("step %d validation  %s", step, _shown(validation))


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


def _json_line(record: dict[str, Any]) -> str:
    """Format a record as strict JSON, which has no NaN, with the seven digits that fp32 holds."""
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
