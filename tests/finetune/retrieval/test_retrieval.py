import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.scale.neighbours import generated_features, measure
from finetune import RetrievalModel
from finetune.retrieval.data import RetrievalBatches
from finetune.retrieval.neighbours import nearest
from finetune.retrieval.spec import RankingConfig
from finetune.retrieval.task import circle_losses
from pretrain import PretrainingModel
from pretrain.common.errors import InputError
from pretrain.common.migrations import rules_of
from pretrain.model.config import ModelConfig
from pretrain.model.vectors import image_vectors, text_vectors
from pretrain.shards.format import caption_vectors
from tests.finetune.small import small_model, task_of
from tests.support import MICRO_MODEL, make_shards, scene_captions


@pytest.fixture
def build(shards, text_checkpoint, tmp_path):
    return lambda *flags, data=shards: task_of(
        "retrieval", data, text_checkpoint, *flags, "--out", tmp_path / "run"
    )


def test_the_circle_loss_has_the_official_value_and_gradient():
    similarities = torch.tensor([[0.8] + [0.2] * 10], requires_grad=True)
    loss = circle_losses(similarities, margin=0.3, scale=32)
    assert loss.item() == pytest.approx(0.3419, abs=5e-5)
    # The weights, both 0.5 here, carry no gradient.
    slope = 32 * 0.5 * (1 - (-loss).exp().item())
    assert_close(torch.autograd.grad(loss, similarities)[0], torch.tensor([[-slope] + [slope / 10] * 10]))

    groups = [torch.tensor([[0.8] + [negative] * 10]) for negative in (0.2, 0.6)]
    both = circle_losses(torch.cat([groups[0], groups[1][:, 1:]], 1), 0.3, 32)
    assert_close(both, sum(circle_losses(group, 0.3, 32) for group in groups) / 2)


@given(st.integers(2, 300), st.integers(0, 99))
def test_neighbours_are_the_nearest_others(size, seed):
    vectors = np.random.default_rng(seed).normal(5, size=(size, 6)).astype(np.float32)
    distances = np.linalg.norm(vectors[:, None] - vectors, axis=2) + np.diag(np.full(size, np.inf))
    found = nearest(vectors, 4, torch.device("cpu"))
    expected = np.sort(distances)[:, : min(4, size - 1)]
    np.testing.assert_allclose(np.take_along_axis(distances, found, 1), expected, atol=0.02)


def test_the_forest_finds_most_true_neighbours_and_each_once(monkeypatch):
    monkeypatch.setattr("finetune.retrieval.neighbours._LEAF_SIZE", 50)
    vectors, cpu = generated_features(700, 16), torch.device("cpu")
    vectors[:60] = vectors[0]  # more copies than a leaf holds
    found, exact = nearest(vectors, 10, cpu), nearest(vectors, 10, cpu, exact=True)
    assert all(len({row, *others}) == 11 for row, others in enumerate(found))
    assert 0.7 < (found[60:, :, None] == exact[60:, None]).any(2).mean() < 1
    assert (found == nearest(vectors, 10, cpu)).all()
    assert 0.7 < measure(vectors)["recall"] < 1


def test_a_run_of_the_first_release_keeps_its_exact_neighbours(build, shards, monkeypatch):
    monkeypatch.setattr("finetune.retrieval.neighbours._LEAF_SIZE", 1)
    monkeypatch.setattr("finetune.retrieval.neighbours._TREES", 1)
    means = np.array([shards.regions(image).features.mean(0, dtype=float) for image in range(20)])
    closest = np.linalg.norm(means[:, None] - means, axis=2).argsort()[:, 1:2]
    batches = build("--ranking.neighbours", 1).batches
    assert (batches.neighbours != closest).any()
    with rules_of(1):
        old = RetrievalBatches(
            shards, (), packer=batches.packer, config=RankingConfig("softmax", neighbours=1), seed=0
        )
    assert (old.neighbours == closest).all()


@pytest.mark.parametrize(("loss", "images", "captions"), [("circle", 21, 1), ("softmax", 2, 3)])
def test_negatives_are_wrong_and_follow_from_the_position(loss, images, captions, build, shards, tmp_path):
    (tmp_path / "list.txt").write_text("0\n7\n")
    flags = ["--ranking.loss", loss, "--ranking.neighbours", 2, "--data.exclude", tmp_path / "list.txt"]
    batches = build(*flags).batches
    drawn = batches.drawn_at(np.arange(150))
    assert (drawn.images.shape[1], drawn.captions.shape[1]) == (images, captions) and drawn.present.all()
    for whole, part in zip(drawn, batches.drawn_at(np.array([149, 3])), strict=True):
        assert (whole[[149, 3]] == part).all()
    assert (drawn.images != build(*flags, "--train.seed", 1).batches.drawn_at(np.arange(150)).images).any()

    owners = np.reshape(shards.images_of(drawn.captions.ravel()), drawn.captions.shape)
    assert (owners[:, 0] == drawn.images[:, 0]).all() and {*owners.flat, *drawn.images.flat}.isdisjoint(
        {0, 7}
    )
    assert (drawn.images[:, 1:] != owners[:, :1]).all() and (owners[:, 1:] != owners[:, :1]).all()
    if loss == "softmax":
        means = np.array([shards.regions(image).features.mean(0, dtype=float) for image in range(20)])
        distances = np.linalg.norm(means[:, None] - means, axis=2)
        distances[:, [0, 7]] = np.inf
        assert (distances.argsort()[owners[:, 0], 1:3] == owners[:, 2:]).any(1).all()
    else:
        assert len({tuple(row) for row in drawn.images[:, 1:]}) == 150


@pytest.mark.parametrize("loss", ["circle", "softmax"])
def test_sharing_a_caption_changes_no_score_or_gradient(loss, build, shards, tokenizer):
    batches, model = build("--ranking.loss", loss).batches, small_model(RetrievalModel, tokenizer)
    batch, (images, captions, _) = batches[np.arange(3)], batches.drawn_at(np.arange(3))
    assert len(batch.pairs.text.layout.grid.occupied) == captions.size
    pairs = [
        pair
        for own_images, own_captions in zip(images, captions, strict=True)
        for pair in [(own_captions[0], i) for i in own_images]
        + [(c, own_images[0]) for c in own_captions[1:]]
    ]
    inputs = model.packer.pack(
        [shards.graph(c)["text"] for c, _ in pairs], [shards.regions(i) for _, i in pairs]
    )
    plain, shared = model.matching_decoder(model.backbone(*inputs).fused).diff()[:, 0], model(batch.pairs)[0]
    assert_close(shared, plain)
    gradients = (
        torch.autograd.grad(scores.square().mean(), model.parameters()) for scores in (shared, plain)
    )
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_a_caption_that_the_image_shares_is_no_negative(build, tmp_path):
    alike = make_shards(tmp_path / "alike", [["a star"]] * 3)
    with pytest.raises(InputError, match=r"data\.shards has no negatives"):
        build(data=alike)
    task = build()
    batch = RetrievalBatches(alike, (), packer=task.module.packer, config=RankingConfig(), seed=0)[
        np.arange(3)
    ]
    assert not batch.present[:, 1:].any() and task.losses(task.module, batch)["ranking"].loss == 0


def test_shards_without_pairs_to_tell_apart_are_refused(build, tmp_path):
    for name, captions, message in [("none", [[], []], "no captions"), ("one", [["a"], []], "two images")]:
        with pytest.raises(InputError, match=message):
            build(data=make_shards(tmp_path / name, captions))


def test_it_starts_as_the_pretrained_model_and_is_scored_alike(
    build, shards, tokenizer, text_checkpoint, vil_pretrain, vil_finetune, tmp_path
):
    pretrained = small_model(PretrainingModel, tokenizer, text_checkpoint=str(text_checkpoint))
    pretrained.save_pretrained(tmp_path / "pretrained")
    model = build("--init", tmp_path / "pretrained").module
    photographs = shards.regions_of([0, 1])
    assert model.match(photographs, "a star") == pytest.approx(pretrained.match(photographs, "a star"))

    model.save_pretrained(tmp_path / "model")
    flags = ["--shards", shards, "--retrieval_images", 12, "--json"]
    ours = json.loads(vil_finetune("evaluate", tmp_path / "model", *flags).out)
    theirs = json.loads(vil_pretrain("evaluate", tmp_path / "pretrained", *flags).out)
    assert ours["retrieval_pool"] == theirs["retrieval_pool"]
    for key, figures in ((key, ours[key]) for key in ("image_retrieval", "text_retrieval")):
        assert {"r1", "r1_chance", "r1_interval"} <= figures.keys()
        assert all(value == pytest.approx(theirs[key][name], abs=1e-4) for name, value in figures.items())
    assert (ours["images_evaluated"], ours["images_seen_in_training"], ours["cut_texts"]) == (12, 12, 0)
    vil_finetune("evaluate", tmp_path / "model", *flags[:2], "--retrieval_images", 1).refused(
        "nothing to choose"
    )


def test_validation_needs_negatives_and_images_of_its_own(build, shards, tmp_path):
    alike = make_shards(tmp_path / "alike", [["a star"], ["A star."], ["a star"]], seed=1)
    with pytest.raises(InputError, match="validation_shards has no negatives"):
        build("--data.validation_shards", alike)
    with pytest.raises(InputError, match="no image is left to train on"):
        build("--data.validation_shards", shards)


@pytest.mark.parametrize("loss", ["circle", "softmax"])
def test_the_vectors_of_the_start_are_kept_and_trained(build, tokenizer, text_checkpoint, tmp_path, loss):
    shards = make_shards(tmp_path / "shards", scene_captions(20), vector_width=6)
    config = ModelConfig(**MICRO_MODEL, text_checkpoint=str(text_checkpoint))
    pretrained = PretrainingModel(config, tokenizer, shards.extractor, vectors=True)
    for parameter in pretrained.parameters():
        parameter.data += torch.randn_like(parameter)
    pretrained.save_pretrained(tmp_path / "start")
    flags = ["--init", tmp_path / "start", "--ranking.loss", loss, "--train.batch_size", 6]
    task = build(*flags, data=shards)
    assert (task.weights, task.group_size) == ({"ranking": 1, "contrastive": 1}, 6)

    batch, (images, captions, _) = task.batches[np.arange(6)], task.batches.drawn_at(np.arange(6))
    graphs = shards.graphs_of(captions[:, 0])
    texts = text_vectors(pretrained, [graph["text"] for graph in graphs], caption_vectors(graphs))
    _, vectors = task.module.eval()(batch.pairs, batch.stored)
    assert_close(vectors[:2], (image_vectors(pretrained, shards.regions_of(images[:, 0])), texts))
    task.losses(task.module, batch)["contrastive"].loss.backward()
    assert all(parameter.grad.any() for parameter in task.module.vector_head.parameters())
    assert build(*flags, "--ranking.contrastive", 0, data=shards).module.vector_head is None
