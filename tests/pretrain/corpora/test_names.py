"""Captions, questions and exclusion lists find the same image by every spelling of its name."""

import csv
import posixpath
from unicodedata import normalize

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.extending import ImageFinder
from finetune.vqa.joining import read_questions
from pretrain.cli import main
from pretrain.shards.exclusion import excluded_images
from pretrain.shards.reader import Shards
from tests.pretrain.sharding.inputs import FEATURES, row, stored

FILES = [
    *("dogs/1.jpg", "cats/1.jpg", "front/012345678905.jpg", "back/012345678905.jpg"),
    *("trip/café.jpg", normalize("NFD", "trip/Señor, asleep.png"), "trip/IMG_3.JPG", "more/7.jpg"),
    *("twins/a.jpg", "twins/A.jpg"),
]


@st.composite
def spellings(draw, file, root):
    is_alone = sum(posixpath.basename(other) == posixpath.basename(file) for other in FILES) == 1
    if file == "more/7.jpg" and draw(st.booleans()):
        return draw(st.sampled_from(["7", "7.0"]))
    start = draw(st.sampled_from(["", "./", root, *[None] * is_alone]))
    name = posixpath.basename(file) if start is None else start + file
    if "twins" not in file:
        name = draw(st.sampled_from([name, name.upper(), name.lower()]))
    return normalize(draw(st.sampled_from(["NFC", "NFD"])), name).replace("/", draw(st.sampled_from("/\\")))


def shard(features, out, *flags):
    assert main(["shard", f"--features={features}", f"--out={out}", "--workers=1", *flags]) == 0
    return Shards([out])


def file_of(regions):
    return FILES[round(float(regions.features[0, 0] - FEATURES[0, 0]))]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each image's features tell which file it is."""
    features = tmp_path_factory.mktemp("names") / "features.tsv"
    features.write_text("".join(row(file, features=FEATURES + n) + "\n" for n, file in enumerate(FILES)))
    return features, shard(features, features.with_name("shards"))


@settings(max_examples=40)
@given(files=st.lists(st.sampled_from(FILES), min_size=1, max_size=8), data=st.data())
def test_every_reader_finds_the_same_images(corpus, tmp_path_factory, files, data):
    (features, shards), folder = corpus, tmp_path_factory.mktemp("spelt")
    root = data.draw(st.sampled_from(["/home/me/", "C:/photos/", "../all/"]))
    names = [data.draw(spellings(file, root)) for file in files]
    with (table := folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption", "question"), *zip(names, files, files, strict=True)])
    (lines := folder / "names.txt").write_text("\n".join(names))

    shard(features, folder / "out", f"--captions={table}")
    captions = {file_of(regions): record.captions for record, regions in stored(folder / "out").values()}
    assert captions == {file: [file] * files.count(file) for file in files}
    for asked in (shards, Shards([folder / "out"])):
        images = ImageFinder(asked).find([question.image for question in read_questions(table)], table)
        assert [file_of(asked.regions(image)) for image in images] == files
    for listed in (table, lines):
        assert {file_of(shards.regions(image)) for image in excluded_images(shards, [listed])} == set(files)
