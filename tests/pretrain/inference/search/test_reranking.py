"""`search --rerank`, which needs an evaluation that shows a gain."""

import shutil

import pytest
import torch

from pretrain.engine.run.results import record_evaluation
from tests.dual_encoders import TEXTS, blotches
from tests.pretrain.inference.search.helpers import NAMES, image_vectors, ranking


@pytest.fixture
def in_run(corpus, tmp_path, monkeypatch):
    """The trained model, which commands now take from a run's folder."""
    folder = shutil.copytree(corpus.folder / "trained", tmp_path / "run/model")
    for name in ("config.yaml", "metrics.jsonl"):
        (folder.parent / name).touch()
    monkeypatch.setitem(corpus.models, "trained", ([folder], corpus.models["trained"][1]))
    return folder


def record_reranking(model, recall, shards="val", **figures):
    recalls = {"image_retrieval": {"r1": recall}, "vectors_image_retrieval": {"r1": 0.5}}
    record_evaluation(model, {"shards": shards}, {"retrieval_pool": {"reranked": 5}, **recalls, **figures})


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_needs_a_gain_on_new_images(run, command, corpus, in_run):
    flags = ["search", "a cat", "--shards", corpus.shards, "--rerank"]
    command(*flags, 5).refused("no evaluation")
    for seen in ("images_seen_in_training", "images_seen_at_least"):
        record_reranking(in_run, 0.9, seen, **{seen: 3})
    command(*flags, 5).refused("no evaluation")
    record_reranking(in_run, 0.6)
    assert len(run(*flags, 5)) == 7
    command(*flags, 6).refused("no evaluation")
    record_reranking(in_run, 0.5, "other")
    command(*flags, 5).refused("50.0%", "--shards other")


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_reads_what_evaluate_has_found(run, command, corpus, in_run):
    flags = ["--shards", corpus.shards, "--rerank", 1]  # which changes no order
    recall = run("evaluate", *flags)["vectors_image_retrieval"]["r1"]
    command("search", "a cat", *flags).refused(f"its vectors alone {recall:.1%}")


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_refuses_another_image_of_the_same_name(run, command, index, images, in_run):
    record_reranking(in_run, 0.6)
    flags = ["search", "a cat", "--index", index, "--images", images, "--rerank", 5]
    assert len(run(*flags)) == 7
    blotches(20).save(images / "p3.png")
    command(*flags).refused(images, "p3.png is another image")


@pytest.mark.parametrize("kind", ["trained"])
def test_reranking_adds_the_heads_logit_for_the_best_alone(run, command, corpus, model, index, in_run):
    record_reranking(in_run, 0.6)
    paths = [corpus.images / name for name in NAMES]
    for text in TEXTS:
        cosines, matches = image_vectors(model, corpus) @ model.embed_texts(text), model.match(paths, text)
        scores = dict(
            zip(NAMES, model.logit_scale * cosines + torch.tensor(matches).logit().numpy(), strict=True)
        )
        expected = sorted(ranking(cosines)[:5], key=scores.get, reverse=True) + ranking(cosines)[5:]
        hits = run("search", text, "--index", index, "--shards", corpus.shards, "--rerank", 5)
        assert [hit["image"] for hit in hits] == expected
        assert hits[0]["match"] == pytest.approx(matches[NAMES.index(expected[0])], abs=1e-3)
    command("search", "a cat", "--index", index, "--rerank", 5).refused("--shards or --images")
