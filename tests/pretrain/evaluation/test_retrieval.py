import json

import numpy as np
import pytest
import torch

from pretrain.engine.ranks import Ranks
from pretrain.evaluation.retrieval import choose_pools, retrieve, score_all
from pretrain.model.config import ModelConfig
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.vectors import image_vectors, text_vectors
from pretrain.shards.damage import SkipAllowance
from pretrain.shards.format import caption_vectors
from pretrain.shards.reader import Shards
from tests.support import MICRO_MODEL, damage_image, make_shards, scene_captions

ALONE = Ranks(0, 1, torch.device("cpu"))


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("shards"), scene_captions(23), vector_width=6)


@pytest.fixture
def model(encoded, tokenizer):
    torch.manual_seed(0)
    return PretrainingModel(ModelConfig(**MICRO_MODEL), tokenizer, encoded.extractor, vectors=True).eval()


@pytest.mark.parametrize(("size", "most", "sizes"), [(10, 5, [10, 10]), (5, 3, [5, 5, 5]), (30, 2, [23])])
def test_pools_are_disjoint_and_full(encoded, size, most, sizes):
    pools = choose_pools(encoded, size, 0, most)
    assert [len(pool.images) for pool in pools] == sizes
    assert len(np.unique(np.concatenate([pool.images for pool in pools]))) == sum(sizes)
    assert pools[0].images.tolist() == choose_pools(encoded, size, 0)[0].images.tolist()


def test_a_run_s_pool_leaves_out_the_images_that_it_may_skip(tmp_path):
    make_shards(tmp_path / "shards", scene_captions(5))
    damage_image(tmp_path / "shards", 2)
    shards = Shards([tmp_path / "shards"], allowance=SkipAllowance(1, tmp_path / "damaged"))
    assert sorted(choose_pools(shards, 9, 0)[0].images) == [0, 1, 3, 4]


def test_a_new_model_has_the_recall_of_its_encoder(vil_pretrain, model, encoded, tmp_path):
    model.save_pretrained(tmp_path)
    flags = ["--shards", encoded, "--retrieval_images", 10, "--retrieval_pools", 5, "--json"]
    figures = json.loads(vil_pretrain("evaluate", tmp_path, *flags).out)
    assert figures["retrieval_pool"]["pools"] == 2
    for side in ("image_retrieval", "text_retrieval"):
        assert figures[side] == figures[f"encoder_{side}"]
        assert 3 * figures[side]["r1_chance"] < figures[side]["r1"] < 1


@pytest.mark.parametrize("rerank", [0, 1, 4, 99])
def test_recall_is_that_of_the_vectors_and_then_of_the_head(model, encoded, rerank):
    for parameter in model.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    model.matching_decoder.weight.data *= 30
    (pool,) = choose_pools(encoded, 23, 0)
    texts = text_vectors(model, pool.texts, caption_vectors(pool.graphs))
    logits = model.vector_head.scale() * texts @ image_vectors(model, encoded.regions_of(pool.images)).T
    odds = score_all(model, pool.texts, encoded, pool.images, ALONE, 8)
    hits = []
    for own, of_head, relevant in zip(logits, odds, pool.relevant, strict=True):
        best = own.argsort(descending=True)[: rerank or 1]
        hits.append(relevant[best[(own + of_head)[best].argmax()]].item())
    figures = retrieve(model, encoded, ALONE, pool=23, seed=0, batch_size=8, rerank=rerank)
    assert figures["image_retrieval"]["r1"] == pytest.approx(np.mean(hits))
    plain = pool.relevant.gather(1, logits.argmax(1, keepdim=True)).float().mean().item()
    assert figures["vectors_image_retrieval" if rerank else "image_retrieval"]["r1"] == pytest.approx(plain)


def test_a_model_without_vectors_has_nothing_to_rerank(vil_pretrain, pretrained, shards):
    vil_pretrain("evaluate", pretrained / "model", "--shards", shards, "--rerank", 4).refused(
        "has no vectors"
    )


@pytest.mark.parametrize("vector_width", [6, 0])
def test_a_correction_is_not_applied_to_another_encoder(vil_pretrain, model, tmp_path, vector_width):
    model.save_pretrained(tmp_path / "model")
    other = make_shards(tmp_path / "other", scene_captions(3), identity="other", vector_width=vector_width)
    done = vil_pretrain("evaluate", tmp_path / "model", "--shards", other, "--allow_other_extractor")
    done.refused(other, "compare only")
