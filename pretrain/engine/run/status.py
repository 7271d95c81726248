"""RUN/status.json: how the latest attempt of a run ended. Launchers garble exit statuses, but not this."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pretrain.common.files import read_versioned_json, write_json, writing

FORMAT_VERSION = 1
STATUS_FILE = "status.json"
STOP_FILE = "STOP"

State = Literal["running", "interrupted", "stopped", "diverged", "finished"]
"""An attempt that was killed, or that failed, stays `running`. Only the stop file leads to `stopped`."""


@dataclass
class Status:
    """The content of `status.json`."""

    state: State
    checkpoint_step: int | None
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat())
    format_version: int = FORMAT_VERSION


def read_status(run: Path) -> Status | None:
    path = run / STATUS_FILE
    return read_versioned_json(path, Status, FORMAT_VERSION) if path.is_file() else None


def write_status(run: Path, state: State, checkpoint_step: int | None) -> None:
    with writing(run / STATUS_FILE):
        write_json(run / STATUS_FILE, asdict(Status(state, checkpoint_step)))
