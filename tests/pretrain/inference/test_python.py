"""Lists, kept regions, and a user's own loop."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from pretrain import Pair, PretrainingModel, ShardDataset
from pretrain.model import pairs
from tests.pretrain.sharding.inputs import needs_grid_weights
from tests.support import needs_gpu, random_regions


def test_lists_give_what_single_calls_do(album, extracted, monkeypatch):
    monkeypatch.setattr(pairs, "BATCH_SIZE", 2)
    names, texts = ["p0.png", "p1.png", "p2.png", "p0.png", "p3.png"], ["a", "a star", "the", "red", "a a a"]
    photographs = [album.photos / name for name in names]
    photographs[1:3] = Image.open(photographs[1]), pickle.loads(pickle.dumps(album.regions["p2.png"]))
    singles = [(album.regions[name], text) for name, text in zip(names, texts, strict=True)]

    scores = album.model.match(photographs, texts)
    assert scores == pytest.approx([album.model.match(*pair) for pair in singles], abs=1e-4)
    assert extracted == [3]
    vectors = album.model.embed(iter(photographs), np.array(texts))
    assert np.abs(vectors - [album.model.embed(*pair) for pair in singles]).max() < 1e-4
    answers = album.vqa.answer(photographs, tuple(texts), top=2)
    assert answers == [pytest.approx(album.vqa.answer(*pair, top=2), abs=1e-4) for pair in singles]


def test_one_photograph_or_one_text_goes_with_each_of_a_list(album):
    model, (first, second) = (
        album.model,
        album.model.extract([album.photos / "p0.png", album.photos / "p1.png"]),
    )
    assert model.match(first, ["a", "the"]) == pytest.approx(model.match([first, first], ["a", "the"]))
    assert model.match([first, second], "a") == pytest.approx(model.match([first, second], ["a", "a"]))
    assert model.match([first], "a") == [model.match(first, "a")]
    assert model.match([], "a") == [] and model.embed(first, []).shape == (0, model.config.co_width)
    assert model.fill(first, "a [MASK]") == pytest.approx(
        model.fill(album.photos / "p0.png", "a [MASK]"), abs=1e-4
    )


@pytest.mark.parametrize(
    ("photograph", "caption", "cause"),
    [
        ("p0.png", float("nan"), r"the caption must be a string, not float \(nan\)"),
        ("p0.png", ["a", None], "the caption at index 1 must be a string, not NoneType"),
        ("p0.png", {"a", "b"}, "the caption must be a string, not set"),
        (["p0.png", float("nan")], "a", "the photograph at index 1 must be a path"),
        (b"bytes", "a", "the photograph must be a path, a PIL image or Regions, not bytes"),
        (["p0.png"], ["a", "b"], "photograph has 1 items, but caption has 2"),
        (["p0.png", "gone.png"], "a", r"gone\.png: No such file"),
        (random_regions(np.random.default_rng(0)), "a", "regions have 13 features"),
    ],
)
def test_a_wrong_argument_is_named(album, photograph, caption, cause, monkeypatch):
    monkeypatch.chdir(album.photos)
    with pytest.raises(ValueError, match=cause):
        album.model.match(photograph, caption)


def test_a_model_without_heads_embeds_and_refuses_the_rest(album):
    model, regions = PretrainingModel.from_pretrained(album.folder / "headless"), album.regions["p0.png"]
    assert np.array_equal(model.embed(regions, "a"), album.model.embed(regions, "a"))
    assert model.encode(model.collate([Pair(regions, "a")])).match_logits is None
    for method in (model.match, model.fill):
        with pytest.raises(ValueError, match="headless: has no pretraining heads"):
            method(regions, "a [MASK]")


def test_a_loader_s_workers_give_each_pair_once(album, shards):
    model, dataset = album.model, ShardDataset(album.shards, album.model)
    batches = list(DataLoader(dataset, batch_size=4, shuffle=True, collate_fn=model.collate, num_workers=1))
    seen = [pair for batch in batches for pair in zip(batch.images, batch.captions, strict=True)]
    assert sorted(seen) == [(name, caption) for name in album.regions for caption in album.captions]
    logits = torch.cat([model.encode(batch.to("cpu")).match_logits for batch in batches])
    singles = [model.match(album.regions[name], caption) for name, caption in seen]
    assert logits.sigmoid().tolist() == pytest.approx(singles, abs=1e-4)
    assert batches[0].to("meta").packed_text.layout.grid.occupied.is_meta
    assert dataset[-1].image == list(dataset)[9].image
    with pytest.raises(ValueError, match="make shards that fit"):
        ShardDataset(str(shards), model)


def test_each_token_and_region_has_its_own_output(shards, pretrained):
    model, rng = PretrainingModel.from_pretrained(pretrained / "model"), np.random.default_rng(0)
    both = [Pair(random_regions(rng, count=2), "a red star"), Pair(random_regions(rng, count=4), "a")]
    together = model.encode(model.collate(both))
    assert together.token_mask.sum(1).tolist() == [5, 3] and together.region_mask.sum(1).tolist() == [2, 4]
    for place, pair in enumerate(both):
        alone = model.encode(model.collate([pair]))
        for name, mask in [("tokens", together.token_mask), ("regions", together.region_mask)]:
            rows = getattr(together, name)[place]
            torch.testing.assert_close(rows[mask[place]], getattr(alone, name)[0], atol=1e-4, rtol=0)
            assert not rows[~mask[place]].any()

    regions = both[1].regions
    regions.boxes, regions.features = regions.boxes[::-1], regions.features[::-1]
    turned = model.encode(model.collate(both[1:]))
    torch.testing.assert_close(turned.regions[0].flip(0), together.regions[1], atol=1e-3, rtol=0)
    together.regions[..., 0].sum().backward()
    assert model.backbone.region_embedding.features.weight.grad.any()


@needs_gpu
@needs_grid_weights
def test_a_batch_on_a_gpu(album):
    model, pair = PretrainingModel.from_pretrained(album.folder / "model"), Pair(album.regions["p0.png"], "a")
    outputs = model.cuda().encode(model.collate([pair]).to("cuda"))
    assert outputs.match_logits.sigmoid().item() == pytest.approx(album.model.match(*pair[:2]), abs=1e-3)
