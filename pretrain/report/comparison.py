"""Which runs can be compared: those that differ only in their seed, and those whose losses add up alike."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from pretrain.engine.config import dotted
from pretrain.report.runs import RunRecord

NO_VALUE = "\N{EN DASH}"

_SEED = "train.seed"
_LOSS_WEIGHT = re.compile(r"(?!data\.|optimizer\.)(.*[._])?weights?(\..*)?")

Group = list[RunRecord]


def settings_of(run: RunRecord) -> dict[str, str]:
    return {key: _spelt(value) for key, value in dotted(run.settings) if key not in ("out", "format_version")}


def seed_groups(runs: Sequence[RunRecord]) -> list[Group]:
    """Runs that differ only in their seed, and have all finished or come equally far."""

    def likeness(run: RunRecord) -> Hashable:
        return run.state == "finished" or -run.last_step, frozenset((settings_of(run) | {_SEED: ""}).items())

    return [
        group for group in _grouped(runs, likeness) if len({settings_of(run).get(_SEED) for run in group}) > 1
    ]


def weight_groups(runs: Sequence[RunRecord]) -> list[Group]:
    """Runs whose total loss is the same weighted sum. Those that have logged nothing are in none."""

    def weights(run: RunRecord) -> Hashable:
        # A switch, such as attreg.enabled, adds or changes a term.
        return frozenset(
            (key, value if isinstance(value, int | float) else _spelt(value))
            for key, value in dotted(run.settings)
            if value and (_LOSS_WEIGHT.fullmatch(key) or key.endswith(".enabled"))
        )

    return _grouped([run for run in runs if "loss" in run.curves], weights)


def cells(
    values: Mapping[int, float],
    runs: Sequence[RunRecord],
    groups: Sequence[Group],
    shown: Callable[[float], str],
) -> list[str]:
    """A figure of each run, given by the run's number, and then its mean and range in each group."""

    def spread(group: Group) -> str:
        own = [values[run.number] for run in group if run.number in values]
        if len(own) < len(group):
            return NO_VALUE
        return f"{shown(statistics.fmean(own))} ({shown(min(own))} to {shown(max(own))})"

    own = (shown(values[run.number]) if run.number in values else NO_VALUE for run in runs)
    return [*own, *map(spread, groups)]


def _grouped(runs: Sequence[RunRecord], key: Callable[[RunRecord], Hashable]) -> list[Group]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _spelt(value: object) -> str:
    """A list's own lists are not spelt out: YAML's aliases can nest without end."""
    parts = value if isinstance(value, list) else [value]
    words = ["..." if isinstance(part, list | dict) else str(part) for part in parts if part is not None]
    return ", ".join(words) or NO_VALUE
