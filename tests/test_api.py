"""The few methods that are promised for ever."""

import ast
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from finetune import VqaModel
from pretrain import PretrainingModel
from pretrain.cli import main
from pretrain.common.hub import weights_folder
from pretrain.model.config import ModelConfig
from pretrain.model.packing import pack_regions, pack_text
from pretrain.shards.reader import Shards
from tests.finetune.vqa.small import ANSWERS, small_model
from tests.pretrain.sharding.inputs import GRID, needs_grid_weights
from tests.support import MICRO_MODEL, ROOT, VOCABULARY, flip_bit, needs_gpu


@pytest.fixture(scope="module")
def photograph(tmp_path_factory):
    path = tmp_path_factory.mktemp("photographs") / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize((60, 40)).save(
        path
    )
    return path


@pytest.fixture(scope="module")
def stored(photograph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    assert main(list(map(str, ["shard", "--images", photograph.parent, *GRID, "--out", folder]))) == 0
    return Shards([folder])


@pytest.fixture(scope="module")
def model(stored, tokenizer, tmp_path_factory):
    torch.manual_seed(0)
    config = ModelConfig(**MICRO_MODEL | {"dropout": 0.5, "init_scale": "fan_in", "max_tokens": 8})
    folder = tmp_path_factory.mktemp("model")
    PretrainingModel(config, tokenizer, stored.extractor).save_pretrained(folder)
    return PretrainingModel.from_pretrained(str(folder))


@torch.no_grad()
def plain(model, stored, tokens):
    ids = np.array([VOCABULARY.index(token) for token in f"[CLS] {tokens} [SEP]".split()])
    text = pack_text(ids, np.array([len(ids)]), ids == model.tokenizer.mask_id)
    return model(text, pack_regions([stored.regions(0)], "mean"))


def test_match_is_the_matching_head_on_the_stored_regions(model, stored, photograph):
    expected = float(plain(model, stored, "a red star").matching[0].softmax(0)[1])
    assert model.match(str(photograph), "A red star") == pytest.approx(expected, abs=1e-4)
    assert model.match(Image.new("RGB", (60, 40)), "A red star") != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("caption", "tokens"),
    [
        ("a [MASK] star.", "a [MASK] star ."),
        ("[MASK]", "[MASK]"),
        ("a a a a a [MASK] star", "a a a a a [MASK]"),
    ],
)
def test_fill_is_the_token_head_at_the_blank(model, stored, photograph, caption, tokens):
    shares, numbers = plain(model, stored, tokens).tokens[0].softmax(0).topk(3)
    filled = model.fill(photograph, caption, top=3)
    assert list(filled) == [VOCABULARY[number] for number in numbers]
    assert list(filled.values()) == pytest.approx(shares.tolist(), abs=1e-4)


def test_a_pil_image_is_seen_like_its_file(model, photograph):
    turned = Image.open(photograph).convert("RGBA").transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[ExifTags.Base.Orientation] = 6
    assert model.match(turned, "a star") == model.match(photograph, "a star")
    assert turned.size == (40, 60)


def test_dropout_plays_no_part_and_the_mode_is_kept(model, photograph):
    expected = model.match(photograph, "a star")
    assert model.train().match(photograph, "a star") == expected and model.training
    model.eval()


def test_the_example_in_the_readme(model, stored, photograph, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("run/model")
    small_model("updn", extractor=stored.extractor).save_pretrained("vqa/model")
    Image.open(photograph).save("cat.jpg")
    exec((ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0])
    match, words, answers = map(ast.literal_eval, capsys.readouterr().out.splitlines())
    assert 0 < match < 1 and words.keys() < set(VOCABULARY) and answers.keys() <= set(ANSWERS)


def test_a_model_with_one_flipped_bit_is_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    flip_bit(weights := tmp_path / "model.safetensors", weights.stat().st_size - 9)
    with pytest.raises(ValueError, match=r"model\.safetensors: is damaged: bad checksum"):
        PretrainingModel.from_pretrained(tmp_path)


def test_answer_with_an_extractor_that_has_moved(stored, photograph, tmp_path, monkeypatch):
    # As on another machine, whose cache does not know where the weights are.
    monkeypatch.setattr("pretrain.regions.catalog._weights_link", lambda info: tmp_path / "link")
    moved = replace(
        stored.extractor, settings=stored.extractor.settings | {"weights": str(tmp_path / "gone")}
    )
    small_model("updn", extractor=moved).save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="have moved"):
        VqaModel.from_pretrained(tmp_path / "model").answer(photograph, "Why?")

    weights = shutil.copytree(weights_folder(stored.extractor.settings["weights"]), tmp_path / "weights")
    model = VqaModel.from_pretrained(tmp_path / "model", extractor_weights=weights)
    model.save_pretrained(tmp_path / "again")
    model = VqaModel.from_pretrained(tmp_path / "again")
    logits = model(*model.packer.pack(["What colour?"], [stored.regions(0)])).logits[0]
    answers = model.answer(photograph, "What colour?", top=99)
    assert answers == pytest.approx(dict(zip(ANSWERS, logits.softmax(0).tolist(), strict=True)), abs=1e-4)
    assert list(answers.values()) == sorted(answers.values(), reverse=True)


@pytest.mark.parametrize(
    ("caption", "top", "cause"),
    [
        (" ", 5, "caption is empty"),
        ("a star \ud83d", 5, "once, not 0 times"),
        ("[MASK] [MASK]", 5, "once, not 2 times"),
        ("a a a a a a [MASK]", 5, "past the 8 tokens"),
        ("[MASK] \ud83d", 0, "at least 1"),
    ],
)
def test_bad_text(model, photograph, caption, top, cause):
    with pytest.raises(ValueError, match=cause):
        model.fill(photograph, caption, top=top)


def test_bad_photographs(model, pretrained, photograph):
    with pytest.raises(ValueError, match=r"gone\.jpg: No such file"):
        model.match("gone.jpg", "a star")
    with pytest.raises(ValueError, match="cannot be computed here"):
        PretrainingModel.from_pretrained(pretrained / "model").match(photograph, "a star")


@needs_gpu
@needs_grid_weights
def test_on_a_gpu(model, photograph):
    expected = model.match(photograph, "a star")
    assert model.cuda().match(photograph, "a star") == pytest.approx(expected, abs=1e-3)
    model.cpu()
