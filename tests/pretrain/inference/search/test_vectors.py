"""The vectors of the Python methods and of `match`, and the models and shards that have none to compare."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from benchmarks.support.shard_sets import Sample, write_shards
from pretrain import PretrainingModel
from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.regions.siglip import DualEncoder
from pretrain.shards.reader import Shards
from tests.dual_encoders import TEXTS, own_outputs
from tests.pretrain.inference.search.helpers import NAMES, both_models, read_csv


def test_a_model_starts_at_the_encoders_vectors(corpus):
    paths = [corpus.images / name for name in NAMES]
    own = own_outputs(corpus.weights, list(map(Image.open, paths)), TEXTS)
    for model in (corpus.models["siglip"][1], PretrainingModel.from_pretrained(corpus.folder / "untrained")):
        np.testing.assert_allclose(model.embed_images(paths), own.image_embeds, atol=3e-3)
        np.testing.assert_allclose(model.embed_texts(iter(TEXTS)), own.text_embeds, atol=3e-3)
        np.testing.assert_allclose(model.embed_texts(TEXTS[1]), own.text_embeds[1], atol=3e-3)
        mixed = model.embed_images(
            [paths[2], Shards([corpus.shards]).regions(0), Image.open(paths[1]), paths[2]]
        )
        np.testing.assert_allclose(mixed[[0, 2, 3]], own.image_embeds[[2, 1, 2]], atol=3e-3)
        assert model.embed_images([]).shape == model.embed_texts([]).shape == (0, 32)
    assert np.abs(corpus.models["trained"][1].embed_texts(TEXTS) - own.text_embeds.numpy()).max() > 0.1
    with pytest.raises(TypeError, match="text at index 1 must be a string"):
        model.embed_texts(["a cat", float("nan")])


@both_models
def test_the_vectors_of_another_encoder_are_refused_whatever_the_flag(command, corpus, tmp_path):
    shards = Shards([corpus.shards])
    other = replace(shards.extractor, identity="another")
    samples = [Sample(Record("a"), shards.regions(0), [])]
    write_shards(tmp_path / "other", samples, corpus="other", extractor=other, skipped={})
    flags = ["--shards", tmp_path / "other", "--allow_other_extractor"]
    command("index", *flags, "--out", tmp_path / "index").refused(tmp_path / "other", "compare only")
    command("search", "a cat", *flags).refused(tmp_path / "other", "compare only")


def test_a_model_without_vectors_is_refused(vil_pretrain, album, tmp_path):
    model, source = album.folder / "model", ["--shards", album.shards]
    vil_pretrain("index", model, *source, "--out", tmp_path / "index").refused("has no vectors", "siglip")
    vil_pretrain("search", model, "--like", album.photos / "p0.png", *source).refused("has no vectors")
    with pytest.raises(InputError, match="has no vectors"):
        album.model.embed_texts("a cat")
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize("kind", ["trained"])
def test_match_adds_the_similarity_and_encodes_only_new_texts(run, corpus, model, tmp_path, monkeypatch):
    table, encoded, encode = tmp_path / "pairs.csv", [], DualEncoder.encode_texts
    table.write_text((corpus.folder / "captions.csv").read_text() + "p2.png,a new text\nmissing.png,a cat\n")
    monkeypatch.setattr(
        DualEncoder, "encode_texts", lambda self, texts: encoded.extend(texts) or encode(self, texts)
    )
    run("match", "--captions", table, "--shards", corpus.shards, "--out", tmp_path / "scores.csv")
    *rows, missing = read_csv(tmp_path / "scores.csv")
    assert encoded == ["a new text"] and missing == {
        "image": "missing.png",
        "caption": "a cat",
        "match": "",
        "similarity": "",
    }
    for row in rows:
        path, text = corpus.images / row["image"], row["caption"]
        assert float(row["similarity"]) == pytest.approx(
            model.embed_images(path) @ model.embed_texts(text), abs=2e-3
        )
        assert float(row["match"]) == pytest.approx(model.match(path, text), abs=1e-3)
