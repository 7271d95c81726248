from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.shards.mixture import Mixture, turns_before
from pretrain.shards.order import PairOrder
from pretrain.shards.reader import Shards
from tests.support import damage_image, make_shards, metrics_of, run_forked, scene_captions, write_json

WEIGHTS = {"cc": 0.47, "sbu": 0.08, "coco": 0.3, "vg": 0.15}
SIZES = {"cc": 30, "sbu": 9, "coco": 12, "vg": 5}


def make_corpora(root):
    for seed, (name, size) in enumerate(SIZES.items()):
        coco_ids = {"coco": range(100, 100 + size), "vg": [None, 101, None, 777, None]}.get(
            name, [None] * size
        )
        records = [Record(f"{name}{number}", coco_id=coco_id) for number, coco_id in enumerate(coco_ids)]
        captions = scene_captions(size)
        captions[2] = []
        make_shards(root / name, captions, records=records, seed=seed, corpus=name)
    return Shards([root / name for name in SIZES])


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("corpora"))


def sets_of(shards, captions):
    return np.searchsorted(np.cumsum(shards.captions_per_set), captions, side="right")


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 10**9))
def test_each_gets_its_quota_of_every_round_one_turn_at_a_time(quotas, rounds):
    turns = turns_before(rounds * sum(quotas) + np.arange(sum(quotas) + 1), quotas)
    assert turns[:, [0, -1]].tolist() == [[rounds * quota, (rounds + 1) * quota] for quota in quotas]
    assert np.diff(turns).min() >= 0 and (np.diff(turns).sum(0) == 1).all()


@given(st.lists(st.floats(1e-3, 1e3), min_size=4, max_size=4), st.integers(0, 10**12))
def test_any_batch_has_the_mix_to_a_few_pairs(corpora, weights, start):
    captions = Mixture(corpora, 0, weights).captions_at(start + np.arange(512))
    seen = np.bincount(sets_of(corpora, captions), minlength=4)
    assert seen == pytest.approx(512 * np.array(weights) / sum(weights), abs=3)


@given(st.sets(st.integers(0, sum(SIZES.values()) - 1), max_size=3), st.integers(0, 1000))
def test_without_weights_an_epoch_holds_each_kept_pair_once(corpora, excluded, epoch):
    mixture = Mixture(corpora, 0, excluded_images=sorted(excluded))
    images = corpora.images_of(range(corpora.caption_count))
    kept = [caption for caption, image in enumerate(images) if image not in excluded]
    positions = epoch * len(mixture) + np.arange(len(mixture))
    assert sorted(mixture.captions_at(positions)) == kept
    assert set(mixture.random_captions_near(positions, 0)) <= set(kept)


def test_a_set_repeats_no_pair_before_it_has_shown_them_all(corpora):
    mixture = Mixture(corpora, 0, list(WEIGHTS.values()))
    captions = mixture.captions_at(np.arange(3000))
    for number, size in enumerate(mixture.pairs_per_set):
        own = captions[sets_of(corpora, captions) == number]
        assert len(set(own[:size])) == len(set(own[size : 2 * size])) == size


@given(st.lists(st.integers(0, 10**10), min_size=1, max_size=8))
def test_a_position_does_not_depend_on_its_company(corpora, positions):
    mixture = Mixture(corpora, 3, list(WEIGHTS.values()), [0, 31])
    alone = [mixture.captions_at(np.array([position]))[0] for position in positions]
    assert mixture.captions_at(np.array(positions)).tolist() == alone


def test_one_set_is_read_in_its_plain_order(shards):
    positions = np.arange(500)
    expected = PairOrder(shards.caption_count, seed=5).pairs_at(positions)
    assert Mixture(shards, 5, [0.3]).captions_at(positions).tolist() == expected.tolist()


def test_a_set_that_is_excluded_entirely_is_named(corpora):
    with pytest.raises(InputError, match=r"sbu: data\.exclude leaves none"):
        Mixture(corpora, 0, excluded_images=range(30, 39))


@pytest.mark.parametrize(("weights", "message"), [([1], "1 weights for 2"), ([1, 0], "greater than 0")])
def test_bad_weights_are_refused(vil_pretrain, recipe, tmp_path, weights, message):
    flags = ["--data.shards", "a", "b", "--data.weights", *weights, "--out", tmp_path]
    vil_pretrain("train", "--recipe", recipe, *flags).refused("weights", message)


@pytest.mark.parametrize("size", ["base", "large"])
def test_the_second_stage_needs_a_model_of_the_first(vil_pretrain, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--out=run", "--data.exclude=none", "--data.shards", "coco", "vg"]
    first, second = (
        read_recipe(PRETRAINING, [f"--recipe={name}", "--init=null", *flags])
        for name in (size, f"{size}-in-domain")
    )
    assert (second.model, second.objectives) == (first.model, first.objectives)
    vil_pretrain("train", f"--recipe={size}-in-domain", *flags).refused("no exported model")


@pytest.mark.slow
def test_four_corpora_are_mixed_by_weight_and_resume_exactly(recipe, tmp_path):
    corpora = make_corpora(tmp_path)
    damaged = damage_image(tmp_path / "cc", 8)
    questions = write_json(tmp_path / "val.json", {"questions": [{"image_id": 101}, {"image_id": 104}]})

    def train(out, steps, *flags):
        data = ["--data.shards", *corpora.folders, "--data.weights", *WEIGHTS.values()]
        data += ["--data.max_damaged_images", 1, *(flags or ["--data.exclude", questions])]
        sizes = ["--train.batch_size", 500, "--train.micro_batch_size", 500, "--train.steps", steps]
        return run_forked("train", "--recipe", recipe, *data, *sizes, "--out", tmp_path / out)

    done = train("unbroken", 20)
    assert done.status == 0, done.err
    assert "coco: data.exclude drops 2 of 12 images" in done.err and "drops 1 of 5" in done.err
    assert f"skipping {damaged}: image cc8 is damaged" in done.err
    unbroken = metrics_of(tmp_path / "unbroken")
    seen = Counter()
    for record in unbroken:
        seen.update({name: record[f"{name}_pairs"] for name in WEIGHTS}, replaced=record["replaced_samples"])
    assert seen.pop("replaced") > 0 and seen.total() == 10_000
    assert {name: count / 10_000 for name, count in seen.items()} == pytest.approx(WEIGHTS, abs=0.01)

    assert train("broken", 3).status == 0
    (tmp_path / "moved.txt").write_text("COCO_val2014_000000000101.jpg\n")
    train("broken", 6, "--data.exclude", tmp_path / "moved.txt").refused("other data", "data.exclude")
    (tmp_path / "moved.txt").write_text("COCO_val2014_000000000101.jpg\n104\n")
    assert train("broken", 6, "--data.exclude", tmp_path / "moved.txt", "--train.workers", 2).status == 0
    keys = ["step", "loss", "gradient_norm", "replaced_samples", *(f"{name}_pairs" for name in WEIGHTS)]
    for ours, theirs in zip(metrics_of(tmp_path / "broken"), unbroken[:6], strict=True):
        assert [ours[key] for key in keys] == [theirs[key] for key in keys]


def test_the_turns_of_five_billion_pairs_do_not_overflow():
    quotas, positions = [4 * 10**9, 10**9], np.array([45 * 10**8, 95 * 10**8])
    assert turns_before(positions, quotas).tolist() == [[36 * 10**8, 76 * 10**8], [9 * 10**8, 19 * 10**8]]
