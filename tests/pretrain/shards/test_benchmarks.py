import pytest
import torch

from benchmarks import seek
from benchmarks.scale import leaks, storage
from pretrain.engine.ranks import Ranks
from pretrain.objectives.batches import PretrainingBatches


def test_the_benchmark_of_the_leak_checks_drops_the_images_that_it_held_out(tmp_path):
    assert leaks.write_corpus(tmp_path, 10_000, leaks.SETS) == leaks.time_checks(tmp_path)["dropped"] == 200


def test_the_last_rank_resumes_in_a_simulated_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(seek, "PAIRS_PER_SHARD", 20)
    monkeypatch.setattr(seek, "FURTHER_STEPS", 1)
    folder, shard_count = seek.simulate_corpus(tmp_path, 2000)
    read, usual = [], PretrainingBatches.__getitem__
    monkeypatch.setattr(
        PretrainingBatches, "__getitem__", lambda *given: read.append(given[1]) or usual(*given)
    )
    seek.resume(folder, Ranks(7, 8, torch.device("cpu")))
    assert shard_count == 100
    # 2.5 epochs hold 9 whole steps of 8 x 64 pairs. The last rank reads the end of the next two, and no more.
    assert [list(positions) for positions in read] == [
        [*range(end - 64, end)] for end in (10 * 512, 11 * 512)
    ]


def test_the_simulation_gives_a_node_its_share_and_two_windows():
    needs = storage.simulate(2**23, nodes=8)
    assert (needs["lanes"], needs["share_of_the_corpus"]) == (16, 0.125)
    assert needs["cache_gb"] == pytest.approx(2 * 2**20 / 8 * storage.PAIR_BYTES / 1e9, rel=0.1)
