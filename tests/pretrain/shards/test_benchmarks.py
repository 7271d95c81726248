import torch

from benchmarks import extract, loader, seek
from pretrain.engine.ranks import Ranks


def test_the_last_rank_resumes_in_a_simulated_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(seek, "PAIRS_PER_SHARD", 20)
    monkeypatch.setattr(seek, "FURTHER_STEPS", 1)
    folder, shard_count = seek.simulate_corpus(tmp_path, 2000)
    figures = seek.resume(folder, Ranks(7, 8, torch.device("cpu")))
    assert shard_count == 100 and figures["peak_gigabytes"] >= figures["of_which_imports"] > 0


def test_the_loader_is_measured_on_any_shards(shards):
    assert loader.measure(shards, 2).keys() == {"pairs_per_second", "pairs_per_cpu_second"}


def test_both_sides_of_the_extraction_benchmark_run(tmp_path):
    paths = list(extract._generate(tmp_path / "images", [(80, 60)]).iterdir())
    [regions], [plain_boxes] = (side.__wrapped__(64)(paths) for side in (extract._ours, extract._plain))
    assert regions.boxes.shape == (36, 4) and plain_boxes.shape[1] == 4
