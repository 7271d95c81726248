"""What a resume keeps of metrics.jsonl."""

import json
import logging
from codecs import BOM_UTF8
from pathlib import Path

from pretrain.common.errors import first_few
from pretrain.common.files import published

log = logging.getLogger(__name__)


def truncate_metrics(path: Path, first_step: int) -> None:
    """Keep the record of every step before `first_step`, whatever stands between them, and nothing else."""
    path.touch()
    damaged = []
    with published(path) as draft, draft.open("wb") as kept, path.open("rb") as file:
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
