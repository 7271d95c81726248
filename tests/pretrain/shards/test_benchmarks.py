import torch

from benchmarks import seek
from pretrain.engine.ranks import Ranks


def test_the_last_rank_resumes_in_a_simulated_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(seek, "PAIRS_PER_SHARD", 20)
    monkeypatch.setattr(seek, "FURTHER_STEPS", 1)
    folder, shard_count = seek.simulate_corpus(tmp_path, 2000)
    figures = seek.resume(folder, Ranks(7, 8, torch.device("cpu")))
    assert shard_count == 100 and figures["peak_gigabytes"] >= figures["of_which_imports"] > 0
