"""One run of the ordinary commands on one core, with its figures kept beside it."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.support.measuring import run_module
from pretrain.common.files import write_json

Figures = dict[str, Any]


def train_and_measure(
    package: str, flags: Sequence[str], run: Path, measure: Callable[[Path], Figures]
) -> Figures:
    """An unfinished run resumes. One with other flags is left to the trainer, which says what differs."""
    kept = run.with_suffix(".json")
    if kept.exists() and (figures := json.loads(kept.read_text()))["flags"] == flags:
        return figures
    log = run.with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    print(f"training {run}; see {log.name} beside it", file=sys.stderr)
    resumes = run.exists()
    with log.open("ab") as stderr:
        _, cost = run_module(package, "train", *flags, f"--out={run}", stderr=stderr)
    figures = {"model": str(run / "model"), "flags": flags, **measure(run / "model")}
    figures["cost"] = None if resumes else cost  # that of the earlier attempts is not known
    write_json(kept, figures)
    return figures
