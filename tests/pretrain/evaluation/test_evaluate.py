import json
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support.jobs import Job
from pretrain.common.errors import InputError
from pretrain.engine.ranks import Ranks
from pretrain.evaluation.probes import WHOLE, Probes
from pretrain.evaluation.retrieval import Pool, recalls, score_all
from pretrain.model.config import ModelConfig
from pretrain.model.packing import Packer, pack_regions, pack_text
from pretrain.model.pretraining import Predictions, PretrainingModel
from pretrain.objectives.config import NODE_KINDS
from pretrain.shards.mixture import Mixture
from tests.support import MICRO_MODEL, VOCABULARY, make_shards, needs_gpu


@pytest.fixture
def evaluate(vil_pretrain, pretrained):
    def evaluate(shards, *flags, model=pretrained / "model"):
        done = vil_pretrain("evaluate", model, "--shards", shards, "--json", *flags)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return evaluate


@pytest.fixture
def model(shards, tokenizer):
    torch.manual_seed(0)
    return PretrainingModel(
        ModelConfig(**MICRO_MODEL, init_scale="fan_in"), tokenizer, shards.extractor
    ).eval()


def flat(figures):
    nested = {name: value if isinstance(value, dict) else {"": value} for name, value in figures.items()}
    return {
        (name, part, side): number
        for name, parts in nested.items()
        for part, value in parts.items()
        for side, number in enumerate(value if isinstance(value, list) else [value])
    }


def test_figures_depend_on_the_seed_but_not_on_ranks_or_batches(evaluate, pretrained, shards):
    alone = evaluate(shards, "--retrieval_images", 7)
    arguments = ["evaluate", pretrained / "model", "--shards", shards, "--retrieval_images", 7, "--json"]
    job = Job([*arguments, "--batch_size", 5], ranks=3).finish()
    assert flat(json.loads(job.out())) == pytest.approx(flat(alone), abs=2e-4)
    assert alone["matching_pairs"] == 2 * shards.caption_count and alone["retrieval_pool"]["images"] == 7
    other = evaluate(shards, "--seed", 1, "--retrieval_images", 0)
    assert other["loss"] != alone["loss"] and "image_retrieval" not in other


def test_each_probe_blanks_one_whole_node_and_gets_an_image_without_its_caption(tokenizer, tmp_path):
    texts = [
        "a red circle to the left of a blue star",
        "A red circle to the left of a blue star!",
        "a cat",
        "?",
    ]
    shards = make_shards(tmp_path, [[text] for text in texts])
    probes = Probes(Mixture(shards, 0), shards, Packer(tokenizer, 36, "mean", grid_step=1), seed=0)
    first_features = [shards.regions(image).features[0].tolist() for image in range(len(texts))]
    blanked = {}
    for position in range(len(texts)):
        batch = probes[np.array([position])]
        image, other = (
            first_features.index(regions.features[1].tolist())
            for regions in (batch.true_regions, batch.other_regions)
        )
        assert image != other and {image, other} != {0, 1} and batch.has_other.all()
        assert (batch.text.token_ids == tokenizer.mask_id).sum() == len(batch.labels)
        blanked[image] = {
            (*NODE_KINDS, "whole")[kind]: " ".join(VOCABULARY[n] for n in batch.labels[batch.probes == probe])
            for probe, kind in enumerate(batch.kinds)
        }
    for image in (0, 1):
        assert blanked[image]["object"] in ("circle", "star") and blanked[image]["attribute"] in (
            "red",
            "blue",
        )
        assert blanked[image]["relationship"] == "to the left of" and not blanked[image]["whole"]
    assert (blanked[2], blanked[3]) == ({"object": "c ##a ##t", "whole": ""}, {"whole": ""})


def test_matching_and_cloze_equal_a_count_by_hand(evaluate, model, shards, tmp_path):
    model.token_bias.data[[VOCABULARY.index(word) for word in ("red", "circle", "above", "of", "to")]] += 0.3
    model.save_pretrained(tmp_path)
    figures = evaluate(shards, "--retrieval_images", 0, model=tmp_path)

    batch = Probes(Mixture(shards, 0), shards, model.packer, 0)[np.arange(shards.caption_count)]
    true, other = (model(batch.text, regions) for regions in (batch.true_regions, batch.other_regions))
    whole = batch.kinds == WHOLE
    right = torch.cat([true.matching[whole].argmax(1) == 1, other.matching[whole].argmax(1) == 0])
    assert figures["matching_accuracy"] == pytest.approx(right.double().mean().item(), abs=1e-4)
    for name, kinds in [*zip(NODE_KINDS, [[0], [1], [2]], strict=True), ("overall", [0, 1, 2])]:
        own = [probe for probe, kind in enumerate(batch.kinds.tolist()) if kind in kinds]
        expected = {"nodes": len(own)}
        for suffix, predictions in [("", true), ("_shuffled", other)]:
            for top in (1, 5):
                hits = (predictions.tokens.topk(top).indices == batch.labels[:, None]).any(1)
                expected[f"top{top}{suffix}"] = np.mean([hits[batch.probes == probe].all() for probe in own])
        assert {key: figures[f"cloze_{name}"][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert 0 < figures["cloze_overall"]["top1"] < figures["cloze_overall"]["top5"] < 1


def test_a_model_that_sees_scores_in_full_only_with_the_true_image(evaluate, monkeypatch, tmp_path):
    """Each image's one caption names one shape, which this model looks up by the image's features."""
    shapes = ["circle", "square", "triangle", "star"]
    shards = make_shards(tmp_path, [[f"a {shape}"] for shape in shapes])
    known = torch.tensor(np.stack([shards.regions(image).features[0] for image in range(4)]))
    words = torch.tensor([VOCABULARY.index(shape) for shape in shapes])
    forward = PretrainingModel.forward

    def seeing(self, text, regions, *_):
        usual, count = forward(self, text, regions), len(text.layout.grid.occupied)
        firsts = regions.features[regions.layout.output_rows[:count] + 1]
        seen = words[(firsts[:, None] == known).sum(2).argmax(1)]
        matches = text.token_ids.view(count, 4)[:, 2] == seen
        tokens = torch.eye(len(VOCABULARY))[seen[text.layout.output_rows[count:] // 4]]
        return Predictions(tokens, usual.regions, torch.eye(2)[matches.long()])

    monkeypatch.setattr(PretrainingModel, "forward", seeing)
    figures = evaluate(shards)
    assert (figures["matching_accuracy"], figures["matching_pairs"]) == (1, 8)
    keys = ("nodes", "top1", "top5", "top1_shuffled", "top5_shuffled")
    assert [figures["cloze_object"][key] for key in keys] == [4, 1, 1, 0, 0]
    assert [figures["cloze_attribute"][key] for key in keys] == [0, None, None, None, None]


def test_a_model_without_an_opinion_has_no_hit(evaluate, model, tmp_path):
    model.matching_decoder.weight.data.zero_()
    model.save_pretrained(tmp_path / "model")
    captions = [[f"a {'red ' * image}star"] for image in range(11)]
    shards = make_shards(tmp_path / "shards", [*captions, [], [], [f"a {n}" for n in range(7)]])
    figures = evaluate(shards, "--retrieval_images", 12, model=tmp_path / "model")
    assert (figures["matching_accuracy"], figures["matching_pairs"]) == (0, 36)
    assert figures["retrieval_pool"] == {"images": 12, "captions": 16}
    assert not any(
        figures[f"{side}_retrieval"][f"r{top}"] for side in ("image", "text") for top in (1, 5, 10)
    )


def test_captions_that_read_alike_are_no_negatives(evaluate, tmp_path):
    figures = evaluate(make_shards(tmp_path, [["a red star"], ["A red star."]]))
    assert (figures["matching_accuracy"], figures["matching_pairs"]) == (None, 0)
    assert figures["cloze_object"]["nodes"] == 2 and figures["cloze_object"]["top1_shuffled"] is None
    assert figures["image_retrieval"]["r1"] == figures["text_retrieval"]["r1"] is None


def test_every_accuracy_has_its_chance_level_and_an_interval_around_it(evaluate, shards, tokenizer):
    figures = evaluate(shards, "--retrieval_images", 20)
    shares = {
        (section, name): (own[name], own[f"{name}_chance"], own[f"{name}_interval"])
        for section, own in [("", figures), *figures.items()]
        for name in (own if isinstance(own, dict) else ())
        if re.fullmatch(r"\w+_accuracy|r\d+|top\d(_shuffled)?", name)
    }
    assert len(shares) == 6 + 4 * 4 + 2 * 3
    assert all(low <= value <= high and 0 < chance < 1 for value, chance, (low, high) in shares.values())
    assert shares["", "matching_accuracy"][1] == 0.5
    assert shares["cloze_object", "top5"][1] == pytest.approx(5 / tokenizer.size, abs=1e-4)


def test_a_head_that_was_never_trained_is_not_used(evaluate, vil_pretrain, pretrained, shards, tmp_path):
    model = PretrainingModel.from_pretrained(pretrained / "model")
    for layer in (model.matching_decoder, model.backbone.text_pooler):  # as a weight of 0 leaves them
        layer.bias.data.zero_()
    model.save_pretrained(folder := tmp_path / "model")
    figures = evaluate(shards, model=folder)
    assert figures["matching_accuracy"] is None and figures["cloze_overall"]["top1"] is not None
    assert not {"matching_loss", "image_retrieval"} & figures.keys()
    (table := tmp_path / "pairs.csv").write_text("image,caption\n0,a star\n")
    for command, out in (("match", "a.csv"), ("embed", "a.npz")):
        flags = ["--captions", table, "--shards", shards, "--out", tmp_path / out]
        vil_pretrain(command, folder, *flags).refused("was never trained")
    vil_pretrain("search", folder, "a star", "--shards", shards).refused("was never trained")
    with pytest.raises(InputError, match="matching_decoder was never trained"):
        model.match(shards.regions(0), "a star")


def test_figures_are_computed_in_fp32_unless_bf16_is_asked_for(evaluate, shards, monkeypatch):
    seen, forward = set(), PretrainingModel.forward

    def noting(self, *inputs):
        seen.add(torch.is_autocast_enabled(self.token_bias.device.type))
        return forward(self, *inputs)

    monkeypatch.setattr(PretrainingModel, "forward", noting)
    exact = evaluate(shards, "--retrieval_images", 0)
    assert seen == {False}
    quick = evaluate(shards, "--retrieval_images", 0, "--precision", "bf16")
    assert True in seen and quick["loss"] == pytest.approx(exact["loss"], rel=0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_shared_work_gives_the_scores_of_plain_passes(model, shards, device):
    texts, images = ["a red star", "a small circle above a large square", "?"], np.array([9, 2, 17, 4, 11])
    expected = torch.zeros(len(texts), len(images))
    for row, column in np.ndindex(expected.shape):
        ids, lengths, _ = model.tokenizer.encode([texts[row]], 36)
        matching = model(
            pack_text(ids, lengths), pack_regions([shards.regions(images[column])], "mean")
        ).matching
        expected[row, column] = matching[0, 1] - matching[0, 0]
    scores = score_all(
        model.to(device), texts, shards, images, Ranks(0, 1, torch.device(device)), batch_size=2
    )
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)


@given(st.integers(0, 2**32 - 1), st.integers(2, 15))
def test_recall_is_that_of_a_sorted_list(seed, columns):
    rng = np.random.default_rng(seed)
    scores, relevant = rng.integers(0, 9, (6, columns)).astype(float), rng.random((6, columns)) < 0.1
    relevant[np.arange(6), right := rng.integers(0, columns, 6)] = True
    relevant[np.arange(6), right - 1] = False
    ranked = [
        [hit for _, hit in sorted(zip(*row, strict=True))] for row in zip(-scores, relevant, strict=True)
    ]
    expected = {f"r{top}": np.mean([any(row[:top]) for row in ranked]) for top in (1, 5, 10)}
    pool, table = Pool(np.arange(columns), [], np.arange(6), torch.tensor(relevant)), torch.tensor(scores)
    found = recalls([pool], iter([(table, table.T)]))["image_retrieval"]
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["r1_chance"] == pytest.approx(relevant.mean())


def test_bad_input(vil_pretrain, model, pretrained, shards, tmp_path):
    command = ["evaluate", pretrained / "model", "--shards"]
    vil_pretrain(*command, shards, "--retrieval_images", -1).refused("from 0 to 5000")
    vil_pretrain(*command, shards, "--seed", -1).refused("--seed")
    vil_pretrain(*command, make_shards(tmp_path / "mute", [[]])).refused("no captions")
    vil_pretrain(*command, make_shards(tmp_path / "bare", [["a"]], "none")).refused("21 region classes")
    model.token_bias.data[0] = math.nan
    model.save_pretrained(tmp_path / "nan")
    vil_pretrain("evaluate", tmp_path / "nan", "--shards", shards).refused("not all finite")


def test_finite_weights_that_overflow_give_no_figure(vil_pretrain, model, shards, tmp_path):
    for weight in model.parameters():
        weight.data *= 1e30
    model.save_pretrained(tmp_path)
    command = ["evaluate", tmp_path, "--shards", shards, "--retrieval_images", 0, "--json"]
    vil_pretrain(*command).refused("scores are not finite")
    with pytest.raises(InputError, match="scores are not finite"):
        score_all(model, ["a star"], shards, np.arange(2), Ranks(0, 1, torch.device("cpu")), batch_size=2)


def test_regions_without_classes_are_evaluated(evaluate, tokenizer, tmp_path):
    bare = make_shards(
        tmp_path / "bare", [[f"a {shape}"] for shape in ("star", "circle", "square")] * 9, "none"
    )
    PretrainingModel(ModelConfig(**MICRO_MODEL), tokenizer, bare.extractor).save_pretrained(
        tmp_path / "model"
    )
    figures = evaluate(bare, "--retrieval_images", 0, model=tmp_path / "model")
    assert figures["region_accuracy_chance"] == pytest.approx(1 / bare.extractor.feature_width, abs=1e-4)
