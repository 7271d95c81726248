"""The node's cache, in front of a real HTTP server or a folder."""

import errno
import logging
import multiprocessing
import os
import pickle
import shutil
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from benchmarks.support import corpus
from pretrain.common.errors import InputError
from pretrain.engine.data.loader import rank_shares
from pretrain.engine.ranks import Ranks
from pretrain.shards.mixture import Mixture, ReadAhead
from pretrain.shards.order import OrderConfig
from pretrain.shards.reader import Shards
from pretrain.shards.storage import cache, ledger
from pretrain.shards.storage.cache import ShardCache
from pretrain.shards.storage.reading import total_traffic
from tests import servers
from tests.support import flip_bit

PAIRS, BATCH = 512, 32
ORDER = OrderConfig(lanes=4, block_pairs=8, window_pairs=64)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return corpus.random_shards(tmp_path_factory.mktemp("served") / "set", PAIRS, 5, 5, images_per_shard=200)


@pytest.fixture(scope="module")
def size(source):
    return sum(shard.about.tar_bytes for shard in source.sets[0])


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(
        logging.getLogger(cache.__name__), "error", lambda text, *parts: said.append(text % parts)
    )
    return said


class Reader:
    """Reads one node's part of the stream as the loader would, and holds it to the source."""

    def __init__(self, source, parent, limit=None, node=(0, 1), place=None):
        self.source, self.cache = source, ShardCache(parent, limit)
        self.shards = Shards([place or source.folders[0]], cache=self.cache)
        self.mixture, self.ranks = Mixture(self.shards, 0, order=ORDER), Ranks(*node, torch.device("cpu"))
        self.locality = ReadAhead(self.mixture, self.shards)
        self.position = self.most_bytes = 0

    def read(self, pairs=PAIRS):
        """Returns the traffic."""
        steps = np.arange(self.position, self.position + pairs).reshape(-1, BATCH)
        own = [rank_shares(step, BATCH, 1, self.ranks, self.locality)[0] for step in steps]
        expected = [self._pairs(self.source, positions) for positions in own]
        before, self.position = total_traffic(), self.position + pairs
        for positions, theirs in zip(own, expected, strict=True):
            self.locality.prefetch(positions, 10**9)
            assert self._pairs(self.shards, positions) == theirs
            self.most_bytes = max(self.most_bytes, sum(512 * tar.stat().st_blocks for tar in self.files()))
        self.settle()
        return total_traffic(before)

    def settle(self):
        for thread in list(self.cache._downloaders):
            thread.join()

    def files(self, pattern="*.tar"):
        return sorted(self.cache.folder.glob(pattern))

    def _pairs(self, shards, positions):
        images = shards.images_of(self.mixture.captions_at(positions))
        pairs = shards.pairs_or_none(images, self.mixture.random_captions_near(positions, 0))
        return [(regions.features.tobytes(), graph) for regions, graph in pairs]


def test_each_byte_is_fetched_once_and_outlives_the_job(source, size, tmp_path, warnings):
    reader = Reader(source, tmp_path)
    first = reader.read()
    assert (
        first.misses == 0 and first.requests < 0.3 * PAIRS and 0.9 * size < first.fetched_bytes < 1.02 * size
    )
    assert reader.read().requests == Reader(source, tmp_path).read().requests == 0
    assert warnings == []


def test_a_node_with_a_small_cache_fetches_only_its_share(source, size, tmp_path, warnings):
    reader = Reader(source, tmp_path, limit=size // 5, node=(2, 4))
    for _ in range(2):
        traffic = reader.read()
        assert traffic.misses == 0 and traffic.fetched_bytes < 0.3 * size
    assert reader.most_bytes <= size // 5 + 2**16 and warnings == []


def test_the_processes_of_a_node_share_their_downloads(source, size, tmp_path):
    readers = [Reader(source, tmp_path) for _ in range(3)]
    for reader in readers:
        reader.source = reader.shards
    before = total_traffic()

    def read(reader):
        for step in np.arange(PAIRS).reshape(-1, BATCH):
            reader.locality.prefetch(step, PAIRS)
            reader._pairs(reader.shards, step)
        reader.settle()

    jobs = [multiprocessing.get_context("fork").Process(target=read, args=(each,)) for each in readers]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert [job.exitcode for job in jobs] == [0, 0, 0]
    assert 0.9 * size < total_traffic(before).fetched_bytes < 1.02 * size


def test_a_job_never_evicts_what_another_is_reading(source, size, tmp_path):
    slow, fast = (Reader(source, tmp_path, limit=3 * size // 4) for _ in range(2))
    slow.read(BATCH)
    fast.read(2 * PAIRS)
    assert slow.read(BATCH).misses == 0 and fast.most_bytes <= 3 * size // 4 + 2**16


def test_a_reader_without_a_plan_fills_the_cache_around_its_misses(source, tmp_path):
    shards = pickle.loads(pickle.dumps(Shards(source.folders, cache=ShardCache(tmp_path))))
    shards.regions_of([0, 200, 400])
    for thread in list(shards.cache._downloaders):
        thread.join()
    before = total_traffic()
    shards.regions_of(range(PAIRS))
    assert total_traffic(before)[:4] == (0, 0, PAIRS, 0)


def test_a_short_run_does_not_fetch_a_window(source, tmp_path):
    reader = Reader(source, tmp_path)
    reader.locality.prefetch(np.arange(1), end=1)
    reader.settle()
    assert reader.files() == []


def _spoil_a_sample(reader):
    for tar in reader.files():
        flip_bit(tar, tar.stat().st_size // 2)


def _spoil_an_index(reader):
    for path in reader.files("*.npz"):
        with path.open("r+b") as file:  # in place, under the reader's map
            file.seek(path.read_bytes().index(np.load(path)["images"][5].tobytes()) + 12)
            file.write(b"oops")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (_spoil_a_sample, ["fails its checksum"]),
        (_spoil_an_index, []),
        (lambda reader: [os.truncate(tar, 0) for tar in reader.files()], ["fails its checksum"]),
        (lambda reader: shutil.rmtree(reader.cache.folder), ["was deleted"]),
        (
            lambda reader: (reader.cache.folder / ledger.LEDGER_FILE).write_bytes(b"x" * 999),
            ["not a database"],
        ),
    ],
)
def test_a_spoilt_cache_is_filled_again_and_is_never_damage(source, tmp_path, warnings, spoil, said):
    reader = Reader(source, tmp_path)
    reader.read()
    spoil(reader)
    assert reader.read().fetched_bytes > 0
    assert len(warnings) == len(said) and all(part in "".join(warnings) for part in said)
    reader.read()
    assert reader.read().requests == 0


def test_damage_in_the_source_is_still_named_and_is_not_fetched_again(source, tmp_path, warnings):
    folder = shutil.copytree(source.folders[0], tmp_path / "damaged")
    flip_bit(folder / "shard-00000.tar", 5000)
    shards = Shards([folder], cache=ShardCache(tmp_path))
    for _ in range(3):
        before = total_traffic()
        with pytest.raises(InputError, match=r"damaged/shard-00000\.tar: image 0 is damaged"):
            shards.regions(0)
        for thread in list(shards.cache._downloaders):
            thread.join()
    assert total_traffic(before).fetched_bytes < 10**5 and warnings == []


def _fail_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(
    ("name", "number"), [("os.fdopen", errno.ENOSPC), ("pathlib.Path.mkdir", errno.EROFS), (None, None)]
)
def test_a_cache_that_cannot_be_filled_costs_one_warning(source, size, tmp_path, warnings, name, number):
    reader = Reader(source, tmp_path, limit=None if name else size // 100)
    with pytest.MonkeyPatch.context() as patch:
        if name:
            patch.setattr(name, lambda *_, **__: _fail_with(number)())
        traffic = reader.read()
    assert traffic.misses > PAIRS and traffic.fetched_bytes < 1.3 * size
    assert len(warnings) == 1 and (os.strerror(number) if name else "is full") in warnings[0]


def test_a_folder_that_others_may_write_is_not_used(source, tmp_path, warnings):
    reader = Reader(source, tmp_path)
    reader.read(BATCH)
    reader.cache.folder.chmod(0o777)
    before = {path: path.stat().st_mtime_ns for path in reader.files("*")}
    assert Reader(source, tmp_path).read(BATCH).hits == 0 and "not private" in warnings[0]
    assert {path: path.stat().st_mtime_ns for path in reader.files("*")} == before


def test_by_default_only_urls_are_cached_in_a_private_folder_with_no_token(source, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert Reader(source, None).shards.cache is None
    with servers.http_server(source.folders[0].parent) as port:
        reader = Reader(source, None, place=f"http://me:hunter2@127.0.0.1:{port}/set?t0ken")
        assert reader.read(BATCH).misses == 0
    assert reader.cache.folder.parent == tmp_path and reader.cache.folder.stat().st_mode & 0o777 == 0o700
    stored = b"".join(path.name.encode() + path.read_bytes() for path in reader.files("*"))
    assert b"hunter2" not in stored and b"t0ken" not in stored
    assert 0 < reader.cache.limit() <= 0.51 * shutil.disk_usage(tmp_path).free


def test_a_download_that_was_killed_halfway_is_done_again(source, tmp_path, warnings):
    def die_halfway():
        def download(self, _piece, span):
            with closing((self.folder / span.file).open("ab")) as file:
                file.write(b"half")
            os.kill(os.getpid(), 9)

        ShardCache._download = download
        Reader(source, tmp_path).read()

    job = multiprocessing.get_context("fork").Process(target=die_halfway)
    job.start()
    job.join()
    assert job.exitcode == -9 and list(tmp_path.glob("*/*.tar"))
    assert Reader(source, tmp_path).read().misses == 0 and warnings == []


def test_a_batch_does_not_wait_for_ever_for_a_download(source, tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(cache, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(ShardCache, "_download", lambda *_: released.wait())
    reader, start = Reader(source, tmp_path), time.monotonic()
    reader.settle = released.set
    assert reader.read(BATCH).misses == 2 * BATCH and time.monotonic() - start < 60
