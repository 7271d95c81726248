"""Real signals to real ranks."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from pretrain.engine.run.checkpoints import list_checkpoints, read_state
from pretrain.engine.run.status import read_status
from tests.pretrain.engine.helpers import ENDLESS, is_training, wait_for, wait_for_the_end_of
from tests.support import BIN, ROOT, metrics_of

pytestmark = pytest.mark.slow


def assert_saved_the_last_step(run, state):
    step = read_state(list_checkpoints(run)[-1]).progress.step
    assert [record["step"] for record in metrics_of(run)] == list(range(1, step + 1))
    assert (read_status(run).state, read_status(run).checkpoint_step) == (state, step)
    assert not (run / "model").exists()


@pytest.mark.parametrize(
    ("number", "everyone", "status"),
    [(signal.SIGUSR1, False, 0), (signal.SIGTERM, True, 143), (signal.SIGINT, True, 130)],
)
def test_a_signal_makes_all_ranks_save_and_stop(start, tmp_path, number, everyone, status):
    job = start(tmp_path, *ENDLESS, "--train.workers", 1, "--train.zero_stage", 2, ranks=2)
    job.wait_until(is_training(job))
    ranks = [psutil.Process(rank.pid) for rank in job.ranks]
    workers = [worker for rank in ranks for worker in rank.children()]
    for process in [*workers, *ranks] if everyone else ranks[1:]:
        process.send_signal(number)
    assert job.wait() == [status, status]
    assert f"stopped by {number.name}" in job.err() and job.out() == ""
    assert_saved_the_last_step(tmp_path, "interrupted")
    assert len(workers) == 2
    wait_for_the_end_of(workers)


def test_the_stop_file_and_the_time_limit_each_stop_one_life(start, tmp_path):
    job = start(tmp_path, *ENDLESS, ranks=2)
    job.wait_until(is_training(job))
    (tmp_path / "STOP").touch()
    assert "stopped by the stop file" in job.finish().err()
    assert_saved_the_last_step(tmp_path, "stopped")

    job = start(tmp_path, *ENDLESS, "--train.time_limit_minutes", 1e-6, ranks=2).finish()
    assert "resuming from" in job.err() and "stopped by the time limit" in job.err()
    assert_saved_the_last_step(tmp_path, "interrupted")


def test_workers_end_with_a_rank_that_is_killed(start, tmp_path):
    job = start(tmp_path, *ENDLESS, "--train.workers", 2)
    job.wait_until(is_training(job))
    workers = psutil.Process(job.ranks[0].pid).children()
    job.kill()
    assert len(workers) == 2
    wait_for_the_end_of(workers)


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        (["deepspeed", "--num_accelerators"], signal.SIGTERM),
        (["torchrun", "--nproc-per-node"], signal.SIGKILL),
    ],
    ids=["deepspeed", "torchrun"],
)
def test_ranks_save_and_end_when_their_launcher_dies(recipe, shards, tmp_path, master_port, launcher, number):
    run, log = tmp_path / "run", tmp_path / "log"
    command = [*launcher, 2, "--master_port", master_port, "launch/pretrain.sh"]
    command += ["--recipe", recipe, "--data.shards", shards, "--out", run, *ENDLESS, "--train.workers", 1]
    environment = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PYTHON": sys.executable}
    environment["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    with log.open("w") as output:
        front = psutil.Popen(
            map(str, command), cwd=ROOT, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        wait_for(lambda: "samples/s" in log.read_text() or front.poll() is not None)
        assert front.poll() is None, log.read_text()
    finally:
        descendants = front.children(recursive=True) if front.poll() is None else []
        front.send_signal(number)
        front.wait()
        wait_for_the_end_of(descendants)
    assert len(descendants) >= 4
    assert_saved_the_last_step(run, "interrupted")
