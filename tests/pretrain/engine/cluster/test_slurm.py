"""`train --srun` against scripts in the place of Slurm's commands. tests/cluster has the real ones."""

import os
import signal

import pytest

from pretrain.engine.cluster import slurm

COMMANDS = {
    "srun": 'echo "$*" >srun-arguments; env >srun-environment; exit 1',
    "squeue": "echo >>asked; [ $(wc -l <asked) -gt $SILENCES ] && echo RUNNING || { echo busy >&2; exit 1; }",
    "scontrol": 'echo "$*" >>requeued',
}
JOB = {"JOB_ID": "7", "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "8", "CPUS_ON_NODE": "48"}
ASKED_FOR = {"GPUS_PER_NODE": "4", "GPUS_PER_TASK": "1", "CPUS_PER_GPU": "6", "EXPORT_ENV": "NONE"}
ASKED_FOR |= {"CPU_BIND": "quiet,mask_cpu:0xF00", "CPU_BIND_LIST": "0xF00", "MEM_BIND": "mask_mem:0x2"}


@pytest.fixture
def attempt(vil_pretrain, recipe, shards, tmp_path, monkeypatch):
    for name, body in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name, value in (JOB | ASKED_FOR).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SLURMD_NODENAME", "localhost")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def run(*flags, silences=0):
        monkeypatch.setenv("SILENCES", str(silences))
        return vil_pretrain(
            "train", "--srun", "--recipe", recipe, "--data.shards", shards, "--out", "run", *flags
        )

    return run


def test_ranks_get_what_was_granted_and_a_busy_controller_is_asked_again(attempt, tmp_path):
    with pytest.raises(SystemExit):
        attempt(silences=2)
    wanted = {"--export=ALL", "--gpus-per-node=8", "--ntasks=16", "--cpus-per-task=6"}
    assert wanted <= set((tmp_path / "srun-arguments").read_text().split())
    inherited = {line.partition("=")[0] for line in (tmp_path / "srun-environment").read_text().splitlines()}
    assert not inherited & {f"SLURM_{name}" for name in ASKED_FOR}
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


def test_a_controller_that_never_answers_is_named(attempt, tmp_path):
    outcome = attempt(silences=9)
    assert outcome.status == 1 and "busy" in outcome.err and "failed 3 times" in outcome.err
    assert not (tmp_path / "requeued").exists()


def test_a_job_that_saves_nothing_is_not_requeued_for_ever(attempt, tmp_path):
    with pytest.raises(SystemExit):
        attempt("--train.max_failed_attempts", 2)
    assert "2 attempts in a row saved no new checkpoint" in attempt("--train.max_failed_attempts", 2).err
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


def test_the_shell_of_salloc_is_refused_and_counts_no_attempt(attempt, tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_CPUS_ON_NODE")
    outcome = attempt()
    assert outcome.status == 2 and "only on a Slurm job's node" in outcome.err
    assert not list(tmp_path.glob("slurm-*.json"))
