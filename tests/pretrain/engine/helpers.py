"""What the engine's tests share. Functions that run inside a rank must be importable, so they are here."""

import os
import resource
import struct
import time
from contextlib import suppress
from pathlib import Path

import psutil

from pretrain.common.errors import InputError
from pretrain.engine.cluster import watchdog
from pretrain.engine.data import loader
from pretrain.objectives.batches import PretrainingBatches

ENDLESS = ["--train.steps", 10**6, "--train.log_every", 1]
SLOW_READ_SECONDS = 0.2
PATHS = ["padded_heads", "flat_parameters", "cuda_graph", "filler"]


def log_of(run, rank=0):
    return Path(f"{run}-{rank}.log").read_text()


def paths_of(run):
    line = next((line for line in log_of(run).splitlines() if line.startswith("fast paths: ")), "")
    return set(line.replace(",", "").split()[2:])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path, place=-1):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def is_training(job):
    return lambda: "samples/s" in job.err()


def wait_for(condition, seconds=900, pause=0.1):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def wait_for_the_end_of(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_for(lambda: all(map(has_ended, processes)), seconds=300)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def _delay_the_last_ranks_loader(seconds, first_step):
    def delayed_read(steps, step):
        if step >= first_step and steps.ranks.rank == steps.ranks.count - 1:
            time.sleep(seconds)
        return usual_read(steps, step)

    usual_read, loader._Steps.__getitem__ = loader._Steps.__getitem__, delayed_read


def hang_in_the_last_ranks_loader():
    _delay_the_last_ranks_loader(10**6, first_step=4)


def slow_the_last_ranks_loader():
    _delay_the_last_ranks_loader(SLOW_READ_SECONDS, first_step=0)


def lose_sample_27():
    def read(batches, positions):
        if 27 in positions:
            raise InputError("sample 27 is lost")
        return usual_read(batches, positions)

    usual_read, PretrainingBatches.__getitem__ = PretrainingBatches.__getitem__, read


def steps_in_wandb_file(path):
    """A LevelDB log of protobuf records, after a header of 7 bytes. These fit in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, steps = path.read_bytes(), 7, []
    while place < len(content):
        _, length, _ = struct.unpack_from("<IHB", content, place)
        record = Record.FromString(content[place + 7 : place + 7 + length])
        if any("loss" in (item.key, *item.nested_key) for item in record.history.item):
            steps.append(record.history.step.num)
        place += 7 + length
    return steps


def lose_the_c_compiler():
    from torch._inductor import config

    config.cpp.cxx, config.force_disable_caches = ("/no/such/compiler",), True


def lose_patience_sooner():
    watchdog.SILENCE_SECONDS = 8


def move_to_own_disk():
    """The same paths under /proc/self/cwd are then other files for each rank, as on nodes with own disks."""
    os.chdir(f"{os.environ['DISKS']}/{os.environ['RANK']}")
