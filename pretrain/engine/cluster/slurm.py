"""The body of a Slurm job: a rank for each granted GPU, and a requeue until the run is finished."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pretrain.engine.config import RunRecipe
from pretrain.engine.run.checkpoints import list_checkpoints
from pretrain.engine.run.status import read_status
from pretrain.errors import CommandError, InputError
from pretrain.files import read_versioned_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# After one rank has ended, the watchdog ends the others. This is for one that is frozen.
_STRAGGLER_SECONDS = 90
_AS_RANK = 'export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; exec "$@"'


@dataclass
class _Lives:
    """Counted as they begin, since a life that ends with its node has no chance to."""

    format_version: int
    checkpoint: str | None
    begun_there: int


def run_job(recipe: RunRecipe, command: Sequence[str]) -> None:
    """`command` is that of one rank."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise InputError("--srun works only inside a Slurm job; submit launch/pretrain.sbatch with sbatch")
    lives_file, before = Path(f"slurm-{job}.json"), read_status(recipe.out)
    write_json(lives_file, asdict(_next_life(lives_file, recipe)))

    exit_status = _srun(command)
    status = read_status(recipe.out)
    state = status.state if status and status != before else None
    if state in ("finished", "stopped", "diverged") or exit_status == InputError.exit_status:
        lives_file.unlink()
    # Else Slurm has ended the job. It requeues a preempted one by itself, and a cancelled one must stay so.
    elif _slurm("squeue", "--noheader", "--format=%T", f"--jobs={_own_id()}") == "RUNNING":
        _next_life(lives_file, recipe)
        log.info("requeueing job %s", job)
        _slurm("scontrol", "requeue", _own_id())
    if exit_status:
        sys.exit(exit_status)


def _own_id() -> str:
    """In an array, the plain id of one task also names all of them."""
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ["SLURM_JOB_ID"]


def _next_life(lives_file: Path, recipe: RunRecipe) -> _Lives:
    newest = next((path.name for path in reversed(list_checkpoints(recipe.out))), None)
    earlier = read_versioned_json(lives_file, _Lives, FORMAT_VERSION) if lives_file.exists() else None
    barren = earlier.begun_there if earlier and earlier.checkpoint == newest else 0
    if barren >= recipe.train.max_failed_attempts:
        lives_file.unlink()
        raise CommandError(
            f"{recipe.out}: {barren} lives in a row saved no new checkpoint, so the job is not requeued"
            " (train.max_failed_attempts)"
        )
    return _Lives(FORMAT_VERSION, newest, barren + 1)


def _srun(command: Sequence[str]) -> int:
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    per_node = int(os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
    cores = max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // per_node)
    with socket.create_server(("", 0)) as probe:  # rank 0 will run on this node
        port = probe.getsockname()[1]
    address = os.environ.get("MASTER_ADDR") or os.environ["SLURMD_NODENAME"]
    environment = os.environ | {"MASTER_ADDR": address, "MASTER_PORT": str(port), "LOCAL_SIZE": str(per_node)}
    # srun would take this for a second, conflicting way of counting cores.
    environment.pop("SLURM_CPUS_PER_GPU", None)
    log.info("%d ranks on each of %d nodes, meeting at %s:%d", per_node, nodes, address, port)

    # The ranks get these signals too, and this process must outlast their save.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    options = [f"--ntasks={nodes * per_node}", f"--ntasks-per-node={per_node}", f"--cpus-per-task={cores}"]
    options += ["--distribution=block", "--kill-on-bad-exit=0", f"--wait={_STRAGGLER_SECONDS}"]
    return subprocess.call(["srun", *options, "sh", "-c", _AS_RANK, "rank", *command], env=environment)


def _slurm(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode > 0:
        raise CommandError(f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout.strip()
