"""Ranks that die, hang or see other files, and jobs that get in each other's way."""

import json
import os
import signal
import socket
import threading
import time

import pytest

from pretrain.common.errors import CommandError, InputError
from pretrain.engine.cluster.watchdog import watched
from pretrain.engine.run import lease as ownership
from pretrain.engine.run.checkpoints import list_checkpoints, read_state
from pretrain.engine.run.lease import owned, refuse_if_owned
from tests.pretrain.engine import helpers
from tests.pretrain.engine.helpers import ENDLESS, is_training
from tests.support import make_shards, metrics_of, scene_captions

pytestmark = pytest.mark.slow


def last_words(job, rank):
    assert "Traceback" not in job.err(rank)
    return job.err(rank).splitlines()[-1]


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (2, signal.SIGKILL), (0, signal.SIGSTOP), (1, signal.SIGSTOP)]
)
def test_the_others_name_a_dead_or_frozen_rank_and_end(start, tmp_path, victim, number):
    count = max(2, victim + 1)
    job = start(tmp_path, *ENDLESS, ranks=count, prepare=helpers.lose_patience_sooner)
    job.wait_until(is_training(job))
    os.kill(job.ranks[victim].pid, number)
    for rank in set(range(count)) - {victim}:
        job.ranks[rank].join(600)
        assert job.ranks[rank].exitcode == 1
        assert last_words(job, rank).startswith(f"vil-pretrain: rank {victim} on ")
        assert "has died, is frozen or is cut off" in last_words(job, rank)


def test_a_hung_rank_ends_all_and_its_place_is_named(start, tmp_path):
    flags = [*ENDLESS, "--train.timeout_seconds", 20]
    job = start(tmp_path, *flags, ranks=2, prepare=helpers.hang_in_the_last_ranks_loader)
    assert job.wait() == [1, 1]
    assert "no progress for 20 s" in last_words(job, 0)
    assert (
        " in pretrain.engine.data.loader:" in last_words(job, 0).partition("rank 1 on ")[2].partition(";")[0]
    )


def test_a_step_that_one_rank_cannot_read_ends_all_after_a_save(start, tmp_path):
    job = start(tmp_path, "--train.workers", 1, ranks=2, prepare=helpers.lose_sample_27)
    assert job.wait() == [2, 2]
    assert all(last_words(job, rank).endswith("sample 27 is lost") for rank in (0, 1))
    assert read_state(list_checkpoints(tmp_path)[-1]).progress.step == len(metrics_of(tmp_path)) == 3


@pytest.mark.parametrize(
    ("unshared", "message"),
    [
        ("run", "is another folder for rank 1 on "),
        ("shards", "the content of data.shards differs between rank 0 on "),
        ("missing", "/proc/self/cwd/missing"),
    ],
)
def test_ranks_that_see_other_files_take_no_step(start, shards, tmp_path, unshared, message):
    for rank in (0, 1):
        (tmp_path / str(rank)).mkdir()
        make_shards(tmp_path / str(rank) / "shards", scene_captions(3), seed=rank)
    (tmp_path / "0/missing").symlink_to("shards")
    out = "/proc/self/cwd/run" if unshared == "run" else tmp_path / "run"
    data = shards if unshared == "run" else f"/proc/self/cwd/{unshared}"
    options = {"data": data, "ranks": 2, "prepare": helpers.move_to_own_disk, "DISKS": str(tmp_path)}
    job = start(out, "--train.timeout_seconds", 40, **options)
    assert job.wait() == [2, 2]
    assert all(message in last_words(job, rank) for rank in (0, 1))
    assert not list(tmp_path.rglob("config.yaml"))


def test_a_second_job_is_refused_and_a_killed_one_blocks_nobody(start, train, tmp_path):
    run = tmp_path / "run"
    live = start(run, *ENDLESS, ranks=2)
    live.wait_until(is_training(live))
    train(run, *ENDLESS).refused("another job is writing", f"process {live.ranks[0].pid}")

    on_its_port = start(tmp_path / "other", ranks=2, MASTER_PORT=live.port)
    assert on_its_port.wait() == [1, 2] and "in use by another job" in last_words(on_its_port, 1)
    steps = live.err().count("samples/s")
    live.wait_until(lambda: live.err().count("samples/s") > steps + 3)

    live.kill()
    assert train(run, "--train.steps", 2).status == 0


def test_a_taken_port_is_named_by_several_ranks_and_not_needed_by_one(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = str(other.getsockname()[1])
        start(tmp_path / "one", "--train.steps", 2, ranks=1, MASTER_PORT=port).finish()
        assert len(metrics_of(tmp_path / "one")) == 2

        job = start(tmp_path / "two", ranks=2, MASTER_PORT=port)
        job.ranks[0].join(600)
        assert job.ranks[0].exitcode == 1 and f"could not meet at 127.0.0.1:{port}" in last_words(job, 0)


def test_no_thread_of_the_watchdog_outlives_its_block():
    """One that frees torch's store while Python exits aborts the process."""
    before = set(threading.enumerate())
    with watched("train", timeout_seconds=480):
        own = set(threading.enumerate()) - before
    assert len(own) == 2 and not any(thread.is_alive() for thread in own)


def owner_elsewhere(folder):
    path = folder / ".owner-1"
    owner = {"host": "far", "process_space": "far", "pid": os.getpid(), "started": 0, "token": "t"}
    path.write_text(json.dumps({"format_version": 1, **owner}))
    return path


def test_an_owner_on_another_machine_is_alive_while_it_touches_its_file(tmp_path):
    path, done = owner_elsewhere(tmp_path), threading.Event()
    threading.Thread(target=ownership._renew, args=(path, done)).start()
    try:
        with pytest.raises(InputError, match=r"another job .* on far"):
            refuse_if_owned(tmp_path)
    finally:
        done.set()


@pytest.mark.parametrize(("age", "lease"), [(0, 0.5), (3600, 10**6)])
def test_a_silent_owner_on_another_machine_is_succeeded_and_may_write_no_more(
    tmp_path, monkeypatch, age, lease
):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", lease)
    path = owner_elsewhere(tmp_path)
    os.utime(path, (time.time() - age,) * 2)
    earlier = ownership.Lease(path, "t")
    earlier.check()
    with owned(tmp_path) as claim:
        claim.check()
        with pytest.raises(CommandError, match="taken it over"):
            earlier.check()
    assert not list(tmp_path.iterdir())
