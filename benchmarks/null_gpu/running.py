"""Running a command over the null GPU."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.null_gpu import library
from benchmarks.null_gpu.trace import Trace, read_spans

_GPUS_PER_NODE = 8
_CHECKOUT = Path(__file__).resolve().parents[2]


def run(
    program: str | Path,
    *arguments: object,
    ranks: int = 1,
    steps: int | None = None,
    environment: Mapping[str, str] | None = None,
    check: bool = True,
) -> Trace:
    """Run a module (`pretrain`, `finetune`) or a script, alone or as rank 0 of `ranks`.

    With `steps`, the process ends after that many, which spares a longer run's last save.
    """
    gpus = min(ranks, _GPUS_PER_NODE)
    launcher = {"RANK": 0, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_SIZE": gpus}
    launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # never opened
    variables = {
        **os.environ,
        **library.environment(gpus),
        **{name: str(value) for name, value in launcher.items() if ranks > 1},
        "PYTHONPATH": str(_CHECKOUT),
        **(environment or {}),
    }
    with tempfile.NamedTemporaryFile("r") as file:
        # By its path, and with -P, so that its own folder hides no module.
        command = [sys.executable, "-P", Path(__file__).with_name("rank.py"), file.name, steps or 0, program]
        done = subprocess.run(
            list(map(str, [*command, *arguments])), env=variables, capture_output=True, text=True
        )
        if check and done.returncode:
            raise RuntimeError(f"{program} ended with status {done.returncode}:\n{done.stderr[-6000:]}")
        return Trace(done.returncode, done.stdout, done.stderr, *read_spans(file))
