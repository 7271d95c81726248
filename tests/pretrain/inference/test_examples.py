"""The examples of the README and the manual, as they stand there."""

import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from pretrain import PretrainingModel
from pretrain.regions.siglip import SiglipExtractor
from tests.dual_encoders import write_dual_encoder
from tests.support import ROOT


def blocks_of(page, language, holding=""):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block for block in blocks if holding in block]


@pytest.fixture(autouse=True)
def folder(album, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in {
        "model": "run/model",
        "vqa": "vqa/model",
        "shards": "shards",
        "photos": "photos",
    }.items():
        shutil.copytree(album.folder / source, name)
    table = (album.folder / "captions.csv").read_text()
    for name, heading in [("captions", "caption"), ("pairs", "caption"), ("questions", "question")]:
        (tmp_path / f"{name}.csv").write_text(table.replace("caption", heading))
    for number, name in enumerate(["cat.jpg", "dog.jpg"]):
        Image.open(album.photos / f"p{number}.png").save(name)


@pytest.fixture
def small_siglip(tmp_path, monkeypatch):
    weights = str(write_dual_encoder(tmp_path / "dual-encoder"))
    monkeypatch.setattr(SiglipExtractor.__init__, "__defaults__", (weights, None, 4))


@pytest.fixture
def follow(vil_pretrain, vil_finetune):
    def follow(page, holding):
        for line in "".join(blocks_of(page, "bash", holding)).splitlines():
            program, *arguments = shlex.split(line)
            further = ["--workers", 1] if arguments[0] == "shard" else []
            done = {"vil-pretrain": vil_pretrain, "vil-finetune": vil_finetune}[program](*arguments, *further)
            assert done.status == 0, done.err

    return follow


@pytest.mark.parametrize(
    ("page", "tables"), [("README.md", ["scores"]), ("docs/inference.md", ["scores", "answers"])]
)
def test_the_commands_over_pairs(follow, tmp_path, page, tables):
    follow(page, "vil-pretrain match")
    assert all(len((tmp_path / f"{name}.csv").read_text().splitlines()) == 11 for name in tables)


def test_the_commands_of_search(follow, small_siglip, tmp_path):
    shutil.copy("cat.jpg", "photos")
    for page in ("README.md", "docs/search.md"):
        follow(page, "vil-pretrain classify")
        assert Image.open("best.png").width > 1000
        assert len((tmp_path / "labels.csv").read_text().splitlines()) == 7
        (tmp_path / "labels.csv").unlink()
    exec("".join(blocks_of("docs/search.md", "python")), names := {})
    assert names["best"] in range(6)


def test_the_loop_in_the_readme():
    [loop] = blocks_of("README.md", "python", "DataLoader")
    exec(loop, names := {})
    assert names["model"].backbone.region_embedding.features.weight.grad.any()


def test_the_page_on_python(album, small_siglip):
    exec("".join(blocks_of("docs/python.md", "python")), names := {})
    assert len(set(names["scores"])) == 2 and names["vectors"].shape == (2, album.model.config.co_width)
    assert names["similarities"].shape == (2, 2)
    before, after = (
        model.embed(names["regions"], "a")
        for model in (album.model, PretrainingModel.from_pretrained("tuned"))
    )
    assert 0 < np.abs(after - before).max() < 0.1
