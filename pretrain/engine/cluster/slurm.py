"""The body of a Slurm job: a rank for each granted GPU, and a requeue until the run is finished."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pretrain.common.environment import granted_gpus, reserved_port
from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import read_versioned_json, write_json
from pretrain.engine.run.checkpoints import list_checkpoints
from pretrain.engine.run.status import read_status
from pretrain.engine.spec import TaskRecipe

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# After one rank has ended, the watchdog ends the others. This is for one that is frozen.
_STRAGGLER_SECONDS = 90
_AS_RANK = 'export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS; exec "$@"'
# srun would take these for wishes of its own. They are what sbatch was asked for, not what Slurm granted,
# or the binding of the `srun --pty` shell that it was called from.
_INHERITED = (
    *("SLURM_CPUS_PER_GPU", "SLURM_CPUS_PER_TASK", "SLURM_EXPORT_ENV", "SLURM_GPUS", "SLURM_GPUS_PER_NODE"),
    *("SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_TRES_BIND", "SLURM_TRES_PER_TASK", "SLURM_HINT"),
    *(f"SLURM_{kind}_BIND{part}" for kind in ("CPU", "MEM") for part in ("", "_LIST", "_TYPE", "_VERBOSE")),
)
# A busy controller often fails to answer.
_RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60)


@dataclass
class _Attempts:
    """A job's attempts since its newest checkpoint. They count as they begin, since a node may die."""

    format_version: int
    checkpoint: str | None
    begun_there: int


def run_job(recipe: TaskRecipe, command: Sequence[str]) -> None:
    """Start `command` once for each rank with srun, and requeue the job if the run is not finished."""
    # The shell of `salloc` has a job's id, but is on none of its nodes.
    if not (job := os.environ.get("SLURM_JOB_ID")) or "SLURM_CPUS_ON_NODE" not in os.environ:
        raise InputError("--srun works only on a Slurm job's node; submit launch/pretrain.sbatch with sbatch")
    attempts_file, before = Path(f"slurm-{job}.json"), read_status(recipe.out)
    write_json(attempts_file, asdict(_next_attempt(attempts_file, recipe)))

    with reserved_port() as port:  # rank 0 will run on this node
        exit_status = _srun(command, port)
    status = read_status(recipe.out)
    state = status.state if status and status != before else None
    if state in ("finished", "stopped", "diverged") or exit_status == InputError.exit_status:
        attempts_file.unlink()
    # Else Slurm has ended the job. It requeues a preempted one by itself, and a cancelled one must stay so.
    elif _slurm("squeue", "--noheader", "--format=%T", f"--jobs={_own_id()}") == "RUNNING":
        _next_attempt(attempts_file, recipe)
        log.info("requeueing job %s", job)
        _slurm("scontrol", "requeue", _own_id())
    if exit_status:
        sys.exit(exit_status)


def _own_id() -> str:
    """This job's id. In an array, the plain id of one task would also name all the others."""
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    return os.environ["SLURM_JOB_ID"]


def _next_attempt(attempts_file: Path, recipe: TaskRecipe) -> _Attempts:
    newest = next((path.name for path in reversed(list_checkpoints(recipe.out))), None)
    earlier = (
        read_versioned_json(attempts_file, _Attempts, FORMAT_VERSION) if attempts_file.exists() else None
    )
    failed = earlier.begun_there if earlier and earlier.checkpoint == newest else 0
    if failed >= recipe.train.max_failed_attempts:
        attempts_file.unlink()
        raise CommandError(
            f"{recipe.out}: {failed} attempts in a row saved no new checkpoint, so the job is not requeued"
            " (train.max_failed_attempts)"
        )
    return _Attempts(FORMAT_VERSION, newest, failed + 1)


def _srun(command: Sequence[str], port: int) -> int:
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    gpus = granted_gpus()
    per_node = gpus or int(os.environ.get("SLURM_NTASKS_PER_NODE") or 1)
    cores = max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // per_node)
    address = os.environ.get("MASTER_ADDR") or os.environ["SLURMD_NODENAME"]
    environment = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    environment |= {"MASTER_ADDR": address, "MASTER_PORT": str(port), "LOCAL_SIZE": str(per_node)}
    log.info("%d ranks on each of %d nodes, meeting at %s:%d", per_node, nodes, address, port)

    # The ranks get these signals too, and this process must outlast their save.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    # Per node: a rank that sees only its own GPU cannot reach the others directly.
    options = ["--export=ALL", *([f"--gpus-per-node={gpus}"] if gpus else [])]
    options += [f"--ntasks={nodes * per_node}", f"--ntasks-per-node={per_node}", f"--cpus-per-task={cores}"]
    options += ["--distribution=block", "--kill-on-bad-exit=0", f"--wait={_STRAGGLER_SECONDS}"]
    return subprocess.call(["srun", *options, "sh", "-c", _AS_RANK, "rank", *command], env=environment)


def _slurm(*command: str) -> str:
    for pause in (0, *_RETRY_SECONDS):
        time.sleep(pause)
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode <= 0:  # the signal that a requeue sends may reach it too
            return done.stdout.strip()
        log.warning("%s: %s", command[0], done.stderr.strip())
    raise CommandError(f"{' '.join(command)}: failed {1 + len(_RETRY_SECONDS)} times; submit the job again")
