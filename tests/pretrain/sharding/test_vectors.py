"""Shards with a dual encoder's vectors, and the captions that those show to be false."""

import base64
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import webdataset

from pretrain.cli import main
from pretrain.regions.siglip import DualEncoder
from pretrain.regions.types import cosines
from pretrain.shards.format import caption_vectors, read_manifest
from pretrain.shards.reader import Shards
from tests.dual_encoders import TEXTS, blotches, own_outputs, write_dual_encoder

PAIRS = [(f"p{number}.png", TEXTS[(number + shift) % 4]) for number in range(6) for shift in range(2)]


def write_captions(path, pairs):
    path.write_text("image,caption\n" + "".join(f"{name},{text}\n" for name, text in pairs))
    return path


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    weights = write_dual_encoder(folder / "weights")
    (folder / "images").mkdir()
    for number in range(6):
        blotches(number).save(folder / f"images/p{number}.png")
    captions = write_captions(folder / "captions.csv", PAIRS)
    flags = ["--images", folder / "images", "--extractor=siglip", "--weights", weights, "--workers=1"]
    command = ["shard", *flags, "--captions", captions, "--images_per_shard=4"]
    assert main([*map(str, command), f"--out={folder / 'shards'}"]) == 0
    return SimpleNamespace(
        folder=folder, weights=weights, shards=folder / "shards", flags=flags, command=command
    )


def similarities(folder):
    shards, found = Shards([folder]), {}
    for image, record in enumerate(shards.records()):
        for graph in shards.graphs_of(*shards.captions_of([image])):
            found[record.name, graph["text"]] = cosines(
                shards.regions(image).vector, caption_vectors([graph])
            ).item()
    return found


@pytest.fixture
def encoded(monkeypatch):
    texts, encode = [], DualEncoder.encode_texts
    monkeypatch.setattr(
        DualEncoder, "encode_texts", lambda self, some: texts.extend(some) or encode(self, some)
    )
    return texts


def test_stock_webdataset_reads_the_encoders_own_vectors(corpus, vil_pretrain):
    own = own_outputs(corpus.weights, [blotches(number) for number in range(6)], TEXTS)
    seen = []
    for sample in webdataset.WebDataset(sorted(map(str, corpus.shards.glob("*.tar"))), shardshuffle=False):
        name, arrays = (
            json.loads(sample["json"])["file"],
            safetensors.numpy.load(sample["regions.safetensors"]),
        )
        assert cosines(arrays["vector"], own.image_embeds[int(name[1])]) > 0.99
        for caption in json.loads(sample["captions.json"]):
            vector = np.frombuffer(base64.b64decode(caption["vector"]), "<f2")
            assert cosines(vector, own.text_embeds[TEXTS.index(caption["text"])]) > 0.99
            seen.append((name, caption["text"]))
    assert sorted(seen) == sorted(PAIRS)
    assert vil_pretrain("inspect", corpus.shards, "--verify").status == 0


def test_only_shards_with_vectors_need_the_newer_format(corpus, shards):
    assert [read_manifest(folder).format_version for folder in (*shards.folders, corpus.shards)] == [1, 2]


def test_existing_shards_give_their_vectors_and_only_new_texts_are_encoded(
    corpus, vil_pretrain, encoded, tmp_path
):
    captions = write_captions(tmp_path / "more.csv", [*PAIRS, ("p0.png", "a dog")])
    moved = shutil.copytree(corpus.weights, tmp_path / "moved")
    flags = ["--shards", corpus.shards, "--captions", captions, "--workers=1", "--out", tmp_path / "more"]
    other = write_dual_encoder(tmp_path / "other", seed=1)
    vil_pretrain("shard", *flags, "--weights", other).refused(other)
    assert vil_pretrain("shard", *flags, "--weights", moved).status == 0
    found, own = similarities(tmp_path / "more"), own_outputs(moved, [blotches(0)], ["a dog"])
    assert found.pop(("p0.png", "a dog")) == pytest.approx(
        cosines(own.image_embeds, own.text_embeds).item(), abs=0.02
    )
    assert found == similarities(corpus.shards) and encoded == ["a dog"]


@pytest.mark.parametrize("from_shards", [False, True])
def test_min_similarity_leaves_out_and_counts(from_shards, corpus, vil_pretrain, encoded, tmp_path):
    everything = similarities(corpus.shards)
    threshold = np.mean(sorted(everything.values())[7:9])
    kept = {pair: value for pair, value in everything.items() if value >= threshold}
    emptied = 6 - len({name for name, _ in kept})
    command = ["shard", "--shards", corpus.shards, "--workers=1"] if from_shards else corpus.command
    flags = ["--json", "--out", tmp_path / "kept"]
    summary = json.loads(vil_pretrain(*command, f"--min_similarity={threshold}", *flags).out)

    assert similarities(tmp_path / "kept") == kept and bool(encoded) != from_shards
    assert summary["skipped"] == {"dissimilar_captions": 8, "images_without_similar_caption": emptied}
    assert read_manifest(tmp_path / "kept").job.settings["min_similarity"] == threshold
    vil_pretrain(*command, "--min_similarity=-1", *flags).refused("other finished shards")


def test_a_threshold_that_cannot_work_is_refused(corpus, shards, vil_pretrain, tmp_path):
    for flags, message in [
        (["--shards", *shards.folders, "--min_similarity=0.1"], "--extractor siglip"),
        ([*corpus.flags, "--min_similarity=0.1"], "no captions"),
        *(
            (["--shards", corpus.shards, f"--min_similarity={bad}"], "-1 to 1")
            for bad in ("30", "nan", "0,1")
        ),
        (["--shards", corpus.shards, "--min_similarity=1"], "leaves none"),
    ]:
        vil_pretrain("shard", *flags, "--workers=1", "--out", tmp_path / "out").refused(message)


def test_inspect_shows_true_and_shuffled_similarities(corpus, shards, vil_pretrain):
    result = json.loads(vil_pretrain("inspect", corpus.shards, "--json").out)
    true = list(similarities(corpus.shards).values())
    assert result["true_similarity"]["median"] == pytest.approx(np.median(true), abs=1e-4)
    assert result["min_similarity"] == pytest.approx(np.quantile(true, 0.05), abs=1e-4)
    assert result["kept_at_min_similarity"]["true"] == pytest.approx(11 / 12, abs=1e-4)
    assert result["shuffled_similarity"] != result["true_similarity"]
    assert "true_similarity" not in json.loads(vil_pretrain("inspect", *shards.folders, "--json").out)
