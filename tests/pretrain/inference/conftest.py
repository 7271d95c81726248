"""A few photographs, their shards, and untrained models whose outputs differ from pair to pair."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from finetune import VqaModel
from pretrain import PretrainingModel
from pretrain.cli import main
from pretrain.model.config import ModelConfig
from pretrain.regions.extractor import Extractor
from pretrain.shards.reader import Shards
from tests.finetune.vqa.small import small_model
from tests.pretrain.sharding.inputs import GRID
from tests.support import MICRO_MODEL

CAPTIONS = ["a red star", "the small blue circle is above a large square"]


@pytest.fixture(scope="session")
def album(tmp_path_factory, tokenizer):
    folder, rng = tmp_path_factory.mktemp("album"), np.random.default_rng(0)
    (folder / "photos").mkdir()
    names = [f"p{number}.png" for number in range(5)]
    for name in names:
        noise = Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8))
        noise.resize((60, 40)).save(folder / "photos" / name)
    rows = "".join(f"{name},{caption}\n" for name in names for caption in CAPTIONS)
    (folder / "captions.csv").write_text(f"image,caption\n{rows}")
    flags = ["--images", folder / "photos", "--captions", folder / "captions.csv", "--workers", 1, *GRID]
    assert main(list(map(str, ["shard", *flags, "--out", folder / "shards"]))) == 0

    extractor = Shards([folder / "shards"]).extractor
    config = ModelConfig(**MICRO_MODEL | {"init_scale": "fan_in", "dropout": 0.5})
    for name, heads in [("model", True), ("headless", False)]:
        torch.manual_seed(0)
        PretrainingModel(config, tokenizer, extractor, heads=heads).save_pretrained(folder / name)
    small_model("ernie-vil", tokenizer, extractor=extractor).save_pretrained(folder / "vqa")
    model = PretrainingModel.from_pretrained(folder / "model")
    return SimpleNamespace(
        folder=folder,
        photos=folder / "photos",
        shards=folder / "shards",
        captions=CAPTIONS,
        model=model,
        vqa=VqaModel.from_pretrained(folder / "vqa"),
        regions={name: model.extract(folder / "photos" / name) for name in names},
    )


@pytest.fixture
def extracted(monkeypatch):
    """How many photographs each pass of an extractor had."""
    sizes, run = [], Extractor._run
    monkeypatch.setattr(Extractor, "_run", lambda self, batch: sizes.append(len(batch)) or run(self, batch))
    return sizes
