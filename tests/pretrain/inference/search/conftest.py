"""Seven images, their `siglip` shards, and an index of each of two models."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from pretrain import PretrainingModel, Siglip
from pretrain.cli import main
from pretrain.model.config import ModelConfig
from pretrain.shards.reader import Shards
from tests.dual_encoders import TEXTS, blotches, write_dual_encoder
from tests.pretrain.inference.search.helpers import NAMES
from tests.support import MICRO_MODEL


def without_bf16():
    """So that an image's vector does not depend on its batch, even by rounding."""
    return patch("pretrain.regions.siglip.has_bf16", return_value=False)


@pytest.fixture(scope="module", autouse=True)
def in_fp32():
    with without_bf16():
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, tokenizer):
    with without_bf16():
        return write_corpus(tmp_path_factory.mktemp("search"), tokenizer)


def write_corpus(folder, tokenizer):
    weights, images, shards = write_dual_encoder(folder / "weights"), folder / "images", folder / "shards"
    images.mkdir()
    for number, name in enumerate(NAMES):
        blotches(number).save(images / name)
    rows = "".join(f"{name},{TEXTS[number % 4]}\n" for number, name in enumerate(NAMES))
    (folder / "captions.csv").write_text(f"image,caption\n{rows}")
    flags = ["--images", images, "--captions", folder / "captions.csv", "--extractor=siglip", "--workers=1"]
    assert main(list(map(str, ["shard", *flags, "--weights", weights, "--out", shards]))) == 0

    torch.manual_seed(0)
    config = ModelConfig(**MICRO_MODEL | {"init_scale": "fan_in", "dropout": 0.2})
    model = PretrainingModel(config, tokenizer, Shards([shards]).extractor, vectors=True)
    model.save_pretrained(folder / "untrained")
    for side in (model.vector_head.images, model.vector_head.texts):
        torch.nn.init.normal_(side.linear.weight, std=10)
    model.save_pretrained(folder / "trained")
    models = {
        "siglip": (["siglip", "--weights", weights], Siglip.from_pretrained(weights)),
        "trained": ([folder / "trained"], PretrainingModel.from_pretrained(folder / "trained")),
    }
    for kind, (arguments, _) in models.items():
        assert (
            main(list(map(str, ["index", *arguments, "--shards", shards, "--out", folder / f"{kind}-index"])))
            == 0
        )
    return SimpleNamespace(folder=folder, weights=weights, images=images, shards=shards, models=models)


@pytest.fixture
def kind():
    return "siglip"


@pytest.fixture
def model(corpus, kind):
    return corpus.models[kind][1]


@pytest.fixture
def index(corpus, kind):
    return corpus.folder / f"{kind}-index"


@pytest.fixture
def command(vil_pretrain, corpus, kind):
    return lambda name, *flags: vil_pretrain(name, *corpus.models[kind][0], *flags)


@pytest.fixture
def run(command):
    def run(*arguments):
        done = command(*arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def images(corpus, tmp_path):
    return shutil.copytree(corpus.images, tmp_path / "private-folder")
