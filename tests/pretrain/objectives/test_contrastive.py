from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from pretrain.corpora.records import Record
from pretrain.model.config import ModelConfig
from pretrain.model.packing import pack_regions, pack_text
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.vectors import image_vectors, text_vectors
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig, Weights
from pretrain.objectives.contrastive import false_pairs, negatives_in_groups
from pretrain.objectives.losses import pretraining_losses
from pretrain.shards.format import caption_vectors
from tests.support import MICRO_MODEL, make_shards, scene_captions

GROUP = 6
OBJECTIVES = ObjectivesConfig(Weights(contrastive=1))


@pytest.fixture(scope="module", params=[0, 10], ids=["learnt", "corrected"])
def shards(request, tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("shards"), scene_captions(20), vector_width=request.param)


def new_model(shards, tokenizer, noise=0.2):
    torch.manual_seed(0)
    model = PretrainingModel(ModelConfig(**MICRO_MODEL), tokenizer, shards.extractor, vectors=True)
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return model


def batches_of(shards, model, objectives=OBJECTIVES, **options):
    return PretrainingBatches(
        shards, model.tokenizer, model.config, objectives, 0, group_size=GROUP, **options
    )


def sums_and_gradients(model, *batches):
    sums = sum(
        torch.stack([torch.stack(term[:2]) for term in pretraining_losses(model, batch).values()])
        for batch in batches
    )
    return sums, torch.autograd.grad(sums[:, 0].sum(), list(model.parameters()))


def vectors_of(model, shards, images, captions):
    graphs = shards.graphs_of(captions)
    stored = caption_vectors(graphs) if shards.extractor.vector_width else None
    texts = text_vectors(model, [graph["text"] for graph in graphs], stored)
    return image_vectors(model, shards.regions_of(images)), texts


@pytest.mark.parametrize("training", [False, True])
def test_the_loss_is_the_plain_one_over_the_vectors_of_inference(shards, tokenizer, training):
    model = new_model(shards, tokenizer).train(training)
    smoothing = 0.1 if training and not shards.extractor.vector_width else 0
    first_is_right = partial(F.cross_entropy, target=torch.tensor(0), label_smoothing=smoothing)
    batches = batches_of(shards, model, ObjectivesConfig(Weights(contrastive=1, region=0)))
    loss = hits = 0
    for group in np.arange(3 * GROUP).reshape(3, -1):
        images, captions, _ = batches.pairs_at(group)
        seen, read = vectors_of(model, shards, images, captions)
        logits = model.vector_head.scale() * seen @ read.T
        for own in range(GROUP):
            others = np.flatnonzero(~np.array(shards.have_text_of(images[[own] * GROUP], captions)))
            loss += first_is_right(logits[own, [own, *others]]) / 2
            others = np.flatnonzero(~np.array(shards.have_text_of(images, captions[[own] * GROUP])))
            loss += first_is_right(logits[[own, *others], own]) / 2
            hits += int(logits[[own, *others], own].argmax() == 0)
    term = pretraining_losses(model, batches[np.arange(3 * GROUP)])["contrastive"]
    assert (term.loss.item(), term.correct.item()) == (pytest.approx(loss.item(), rel=1e-4), hits)


def test_shared_rows_give_what_separate_pairs_give(shards, tokenizer):
    model, positions = new_model(shards, tokenizer), np.arange(2 * GROUP)
    batch = batches_of(shards, model)[positions]
    shared = model(batch.text, batch.regions, pairing=batch.pairing)
    assert batch.matches.tolist() == [1] * len(positions) + [0] * len(positions)

    # Without false pairs, the paper's batches hold the same true pairs with the same masks.
    alone = PretrainingBatches(shards, tokenizer, model.config, ObjectivesConfig(negative_rate=0), 0)[
        positions
    ]
    expected = model(alone.text, alone.regions)
    torch.testing.assert_close(
        (*shared[:2], shared.matching[: len(positions)]), expected[:3], atol=1e-5, rtol=0
    )
    torch.testing.assert_close(batch[2:6], alone[2:6])

    text, regions = batch.pairing
    false_text = batch.text.token_ids[text.rows], text.layout.grid.occupied.sum(1)
    copied = type(batch.regions)(*(rows[regions.rows] for rows in batch.regions[:2]), regions.layout)
    expected = model(pack_text(*(each.numpy() for each in false_text)), copied)
    torch.testing.assert_close(shared.matching, expected.matching, atol=1e-5, rtol=0)


def test_a_cut_between_groups_and_filler_change_no_loss_and_no_gradient(shards, tokenizer):
    model = new_model(shards, tokenizer)
    batches, positions = batches_of(shards, model), np.arange(3 * GROUP)
    whole = batches[positions]
    expected = sums_and_gradients(model, whole)
    parts = [batches[part] for part in np.split(positions, [GROUP])]
    filled = whole.filled({name: size + 5 for name, size in whole.sizes().items()})
    for found in (sums_and_gradients(model, *parts), sums_and_gradients(model, filled)):
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)
    assert whole.counts == {name: sum(part.counts[name] for part in parts) for name in asdict(Weights())}


def test_a_new_model_has_the_encoder_s_vectors(tokenizer, tmp_path):
    shards = make_shards(tmp_path, scene_captions(3), vector_width=10)
    images, texts = vectors_of(new_model(shards, tokenizer, noise=0), shards, range(3), range(5))
    stored = (
        np.stack([each.vector for each in shards.regions_of(range(3))]),
        caption_vectors(shards.graphs_of(range(5))),
    )
    torch.testing.assert_close((images, texts), [F.normalize(torch.tensor(each).float()) for each in stored])


def test_vectors_are_stored_with_the_model(shards, tokenizer, tmp_path):
    model = new_model(shards, tokenizer)
    model.save_pretrained(tmp_path)
    found = vectors_of(PretrainingModel.from_pretrained(tmp_path), shards, range(3), range(5))
    torch.testing.assert_close(found, vectors_of(model, shards, range(3), range(5)))


def test_a_caption_that_really_matches_is_no_negative(tmp_path):
    captions = [["a red star", "a star"], ["A star!"], ["a blue circle"], ["a square"], ["a red square"]]
    records = [Record(str(number), digest=digest) for number, digest in enumerate([0, 0, 7, 7, 8])]
    shards = make_shards(tmp_path, captions, records=records)
    negatives = negatives_in_groups(shards, range(5), [own[0] for own in captions], group_size=4)
    assert negatives.astype(int).tolist() == [
        [0, 0, 1, 1, 0],  # by its second caption
        [1, 0, 1, 1, 0],
        [1, 1, 0, 0, 0],  # copies of one image
        [1, 1, 0, 0, 0],
        [0, 0, 0, 0, 0],  # alone in its group
    ]


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 99))
def test_a_false_pair_takes_a_negative_and_prefers_its_own_set(count, group, seed):
    rng, places = np.random.default_rng(seed), np.arange(count)
    negatives = (places[:, None] // group == places // group) & (rng.random((count, count)) < 0.5)
    np.fill_diagonal(negatives, False)
    sets = rng.integers(2, size=count)
    images, texts = false_pairs(negatives, sets, group, rate=0.5)
    assert images.tolist() == places.tolist()
    for image, text in zip(images, texts, strict=True):
        assert negatives[image, text] if negatives[image].any() else text == image
        assert sets[text] == sets[image] or not negatives[image, sets == sets[image]].any()


@pytest.mark.parametrize(("rate", "false"), [(0.5, 12), (0.25, 4), (0, 0)])
def test_the_negative_rate_is_the_share_of_false_pairs(shards, tokenizer, rate, false):
    objectives = ObjectivesConfig(Weights(contrastive=1), negative_rate=rate)
    batch = batches_of(shards, new_model(shards, tokenizer), objectives)[np.arange(2 * GROUP)]
    assert batch.matches.tolist() == [1] * 12 + [0] * false


def test_a_plug_in_objective_is_given_every_pair(shards, tokenizer):
    model = new_model(shards, tokenizer)
    batch = batches_of(shards, model, extra={"own": lambda inputs: (inputs, 1)})[np.arange(GROUP)]
    inputs, (text, regions) = batch.extra_targets["own"], batch.pair_layouts()
    assert inputs.matches.tolist() == batch.matches.tolist() and len(set(inputs.seeds)) == 2 * GROUP
    assert (
        inputs.token_ids.tolist()
        == tokenizer.encode([each["text"] for each in inputs.graphs], 36).ids.tolist()
    )
    assert np.flatnonzero(inputs.token_targets).tolist() == text.output_rows[2 * GROUP :].tolist()
    repacked = pack_regions(inputs.images, "mean", targets=inputs.region_targets)
    assert repacked.layout.output_rows.tolist() == regions.output_rows.tolist()


def test_fewer_images_hold_the_correction_closer_to_zero_in_training_only(shards, tokenizer):
    model = new_model(shards, tokenizer)
    batch = batches_of(shards, model)[np.arange(GROUP)]

    def loss(images, training=True):
        model.train(training).vector_head.corpus_size = images
        return pretraining_losses(model, batch)["contrastive"].loss.item()

    few, many = loss(10) - loss(None), loss(40) - loss(None)
    assert few == pytest.approx(4 * many, rel=1e-3) and (few > 0) == bool(shards.extractor.vector_width)
    assert loss(10, training=False) == pytest.approx(loss(None, training=False))
