"""The log of a run: a line of metrics.jsonl per step, dashboards, and progress on standard error."""

import json
import logging
import math
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from pretrain.common.devices import HostCopy
from pretrain.common.errors import first_few
from pretrain.common.files import atomic_write, sync, writing
from pretrain.engine.metrics.dashboards import dashboards
from pretrain.engine.metrics.speed import Speed, SpeedMeter
from pretrain.engine.run.folder import METRICS_FILE, Run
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


class MetricsLogger:
    """Logs a run's steps. All ranks must make the same calls, and the main one writes.

    Logging has two halves, so that no GPU idles for it. `reduce` queues a sum over the ranks behind the work
    at hand, and `write`, a step later, finds that it has arrived.
    """

    def __init__(self, run: Run, engine: ZeroEngine, lease: Lease) -> None:
        self._task, self._ranks, self._lease = engine.task, engine.ranks, lease
        epochs = Epochs(len(self._task.batches), run.recipe.train.batch_size)
        self._last_step = run.recipe.train.last_step(epochs.samples)
        self._path = run.folder / METRICS_FILE
        self._added: dict[int, StepResult] = {}
        self._reduced: list[_Interval] = []
        self._told_of_loss_scale = False
        self._opened = ExitStack()
        if self._ranks.is_main:
            truncate_metrics(self._path, run.first_step)
            self._counters = _EpochCounters(self._task.counters, epochs, self._path)
            self._show = self._opened.enter_context(dashboards(run))
        self.speed = SpeedMeter(engine, run.recipe.train)
        self._bar = self._ranks.progress_bar(self._last_step, "step", initial=run.progress.step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._opened.close()

    def add(self, step: int, result: StepResult) -> None:
        self._added[step] = result
        self._bar.update()

    def reduce(self) -> None:
        """Start a log line for the steps added since the last, without waiting for the device."""
        self._reduced.append(self._end_interval())
        if self._ranks.device.type != "cuda":
            self.write()

    def write(self) -> None:
        """Write the log lines that were started."""
        while self._reduced:
            self._write(self._reduced.pop(0))

    def flush(self, validation: dict[str, float] | None = None, *, durably: bool = False) -> None:
        """Write every step now. Do it `durably` before a checkpoint, whose steps are not logged again."""
        self.write()
        self._write(self._end_interval(), validation, durably=durably)

    def _end_interval(self) -> _Interval:
        results, self._added = self._added, {}
        seconds, measurements = self.speed.end_interval()
        own = torch.cat([*(result.totals.flatten() for result in results.values()), measurements.flatten()])
        return _Interval(results, seconds, HostCopy(self._ranks.sum(own)))

    def _write(
        self, interval: _Interval, validation: dict[str, float] | None = None, *, durably: bool = False
    ) -> None:
        if not self._ranks.is_main:
            return
        task, results, sums = self._task, interval.results, interval.sums.receive()
        shape = torch.Size([len(results), *results[max(results)].totals.shape])
        totals, measurements = sums[: shape.numel()].view(shape), sums[shape.numel() :]
        speed = self.speed.of(measurements, interval.seconds, len(results), self._last_step - max(results))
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
            self._counters.add(record)
        last = records[-1]
        last |= {key: value for key, value in speed._asdict().items() if value is not None}
        last |= {f"validation_{key}": value for key, value in (validation or {}).items()}

        self._lease.check()
        means = mean_metrics(totals.sum(0).tolist(), task.weights, task.counters)
        scalars = {key: value for key, value in (last | means).items() if key not in ("step", "skipped")}
        with writing(self._path):
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(map(_json_line, records))
            if durably:
                sync(self._path)
        self._show(last["step"], scalars)
        self._report(last["step"], means, speed, validation)
        self._report_skips({step: result for step, result in results.items() if result.skipped})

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
        self, step: int, means: dict[str, float], speed: Speed, validation: dict[str, float] | None
    ) -> None:
        if self._bar.disable:
            log.info("step %d/%d  %s  %s", step, self._last_step, _shown(means), speed)
        else:
            self._bar.set_postfix_str(f"loss {means['loss']:.4f}, MFU {speed.mfu:.0%}", refresh=False)
        if validation:
            log.info("step %d validation  %s", step, _shown(validation))


@dataclass(frozen=True)
class Epochs:
    """Maps steps to epochs: a step belongs to that of its first sample. Both count from 1."""

    samples: int
    batch_size: int

    def of(self, step: int) -> int:
        return 1 + (step - 1) * self.batch_size // self.samples

    def ends_at(self, step: int) -> bool:
        return self.of(step + 1) > self.of(step)


class _EpochCounters:
    """Sums a task's counters over each epoch. On a resume, it reads the earlier steps from the file."""

    def __init__(self, names: Sequence[str], epochs: Epochs, metrics_file: Path) -> None:
        self._names, self._epochs = names, epochs
        self._sums: Counter[str] = Counter()
        if names:
            with metrics_file.open(encoding="utf-8") as file:
                for line in file:
                    self._count(json.loads(line))

    def add(self, record: dict[str, Any]) -> None:
        """Count a step. The record of an epoch's last step gains `epoch_NAME` for each counter."""
        if sums := self._count(record):
            record |= {f"epoch_{name}": total for name, total in sums.items()}
            shown = ", ".join(f"{name.replace('_', ' ')} {total:,}" for name, total in sums.items())
            log.info("epoch %d  %s", self._epochs.of(record["step"]), shown)

    def _count(self, record: dict[str, Any]) -> Counter[str] | None:
        self._sums.update({name: record.get(name, 0) for name in self._names})
        if not self._epochs.ends_at(record["step"]):
            return None
        sums, self._sums = self._sums, Counter()
        return sums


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
