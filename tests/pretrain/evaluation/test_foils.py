import gzip
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pretrain import PretrainingModel
from pretrain.common.accuracy import interval
from pretrain.common.errors import InputError
from pretrain.common.rng import derange
from pretrain.corpora.records import Record
from pretrain.evaluation.foils import read_foils
from pretrain.model.config import ModelConfig
from tests.pretrain.sharding.inputs import write_files
from tests.support import MICRO_MODEL, make_shards, shared

TEXTS = ["a red star", "a blue circle", "the small square", "a large triangle", "a star"]


@pytest.fixture(scope="module")
def two_images(tmp_path_factory):
    records = [Record(str(n), f"COCO_val2014_{n:012d}.jpg", coco_id=n) for n in (724, 785)]
    return make_shards(tmp_path_factory.mktemp("two"), [[], []], records=records)


def crepe(image, caption, foil):
    return {"filename": f"{image:012d}.jpg", "caption": caption, "negative_caption": foil}


def test_the_three_benchmarks_against_single_calls(vil_pretrain, tokenizer, two_images, tmp_path):
    torch.manual_seed(0)  # untrained, its scores lie far apart
    model = PretrainingModel(ModelConfig(**MICRO_MODEL, init_scale="fan_in"), tokenizer, two_images.extractor)
    model.save_pretrained(tmp_path / "model")
    asked = [(image, caption, foil) for image in (724, 785) for caption in TEXTS[:3] for foil in TEXTS[3:]]
    valse = [
        {"image_file": f"{image:012d}.jpg", "caption": caption, "foil": foil, "mturk": {"caption": n % 4}}
        for n, (image, caption, foil) in enumerate(asked)
    ]
    files = {
        "crepe/swap_obj.json": dict(enumerate(crepe(*each) for each in [*asked, (1, "absent", "image")])),
        "crepe/ties.json": {"0": crepe(724, "A STAR", "a star"), "1": crepe(785, "a star", "A STAR")},
        "plus/swap_obj.json": [crepe(*each) | {"caption2": "yellow"} for each in asked],
        "valse/relations.json": dict(enumerate(valse)),
    }
    flags = [
        "evaluate",
        tmp_path / "model",
        "--shards",
        two_images,
        "--foils",
        write_files(tmp_path / "foils", files),
    ]
    done = vil_pretrain(*flags, "--json", "--batch_size", 5)
    found = json.loads(done.out)["foils"]
    assert "1 of its images are not in" in done.err

    for suffix, shown in [("", {724: 0, 785: 1}), ("_shuffled", {724: 1, 785: 0})]:
        scores = np.array(
            [model.match(two_images.regions(shown[n]), [*texts, "yellow"]) for n, *texts in asked]
        )
        hits = scores[:, 0] > scores[:, 1]
        expected = {
            ("sugarcrepe", "swap_obj"): hits,
            ("sugarcrepe", "ties"): [False, False],
            ("sugarcrepe", "overall"): [*hits, False, False],
            ("sugarcrepe_pp", "swap_obj"): hits & (scores[:, 2] > scores[:, 1]),
            ("valse", "relations"): hits[np.arange(len(asked)) % 4 >= 2],
        }
        assert 0 < hits.mean() < 1
        for (benchmark, category), right in expected.items():
            own = found[benchmark][category]
            assert (own["items"], own[f"accuracy{suffix}"]) == (len(right), round(np.mean(right), 4))
            assert own[f"interval{suffix}"][0] <= own[f"accuracy{suffix}"] <= own[f"interval{suffix}"][1]
    assert "with shuffled images" in vil_pretrain(*flags).out


def test_the_interval_is_wilson_s_and_copies_of_an_item_do_not_narrow_it():
    hits, images = np.arange(100) < 81, np.arange(100)
    assert interval(hits, images) == pytest.approx([0.7222, 0.8749], abs=1e-4)
    assert interval(hits.repeat(5), images.repeat(5)) == pytest.approx(interval(hits, images))
    assert interval(np.ones(10, bool), images[:10]) == pytest.approx([0.7225, 1], abs=1e-4)


@given(st.lists(st.integers(0, 6), min_size=2).filter(lambda ids: len(set(ids)) > 1), st.integers(0, 9))
def test_shuffling_leaves_no_image_in_its_place(ids, seed):
    others = derange(np.array(ids), seed).tolist()
    assert all(map(int.__ne__, ids, others)) and len({*zip(ids, others, strict=True)}) == len({*others})


def test_the_published_files():
    categories = read_foils([shared("tasks/compositional")])
    counts = dict.fromkeys((benchmark for benchmark, _ in categories), 0)
    for (benchmark, _), items in categories.items():
        counts[benchmark] += len(items)
    assert counts == {"sugarcrepe": 1686, "sugarcrepe_pp": 1056, "valse": 546}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"annotations": []}, "x.json: is not of SugarCrepe"),
        ("[1,", "x.json: line 1"),
        ({"0": crepe(724, "a", "b"), "7": crepe(785, " ", "b")}, "x.json: 7.caption"),
        ([crepe(724, "a", "b") | {"caption2": "c"}, crepe(785, "a", "b")], "x.json: 1: has no caption2"),
        ([crepe(5, "a", "b")], "none of its 1 images"),
        ([crepe(724, "a", "b")], "shuffling them takes two"),
    ],
)
def test_bad_files(vil_pretrain, pretrained, two_images, tmp_path, content, cause):
    foils = write_files(tmp_path, {"x.json": content})
    vil_pretrain("evaluate", pretrained / "model", "--shards", two_images, "--foils", foils).refused(cause)


def test_foils_may_be_gzipped_and_a_table_is_told_the_layouts(tmp_path):
    (tmp_path / "add.json.gz").write_bytes(gzip.compress(json.dumps([crepe(1, "a", "b")]).encode()))
    [[item]] = read_foils([tmp_path / "add.json.gz"]).values()
    assert (item.caption, item.foil) == ("a", "b")
    with pytest.raises(InputError, match="is not of SugarCrepe"):
        read_foils([write_files(tmp_path, {"add.csv": "image,caption,foil"}) / "add.csv"])
