"""Captions, questions and exclusion lists find the same image by every spelling of its name."""

import csv
import posixpath
from contextlib import closing
from unicodedata import normalize

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.extending import ImageFinder
from finetune.vqa.joining import read_questions
from pretrain.cli import main
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.sharding.joining import items_of
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import Item
from pretrain.shards.exclusion import excluded_images
from pretrain.shards.lookup import ImageLookup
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


NUMBERED = ["7", "COCO_val2014_000000000042", "front/000000000009", "back/000000000009", "000000000011"]


@pytest.mark.parametrize(
    ("name", "stored_as"),
    [
        *[(name, "7") for name in ("7", "000000000007.jpg", "COCO_val2014_000000000007.jpg")],
        *[(name, NUMBERED[1]) for name in ("42", "000000000042.jpg", "val2017/000000000042.jpg")],
        ("11", "000000000011"),
        ("front/000000000009.jpg", "front/000000000009"),
        ("side/000000000009.jpg", None),
        ("007", None),
    ],
)
def test_captions_and_questions_find_the_same_image_by_a_number(name, stored_as):
    with closing(Plan()) as plan:
        for each in NUMBERED:
            plan.add_item(Item(each, each, ""))
        joined = [item.name for item in items_of(plan, Record.named(name, [], ""), False).values()]
    records = [Record(image_id(each), coco_id=coco_id_in(each)) for each in NUMBERED]
    [asked] = ImageLookup(records).find_all([name])
    assert joined == ([] if asked is None else [NUMBERED[asked]]) == ([stored_as] if stored_as else [])


def test_a_renumbered_image_is_found_by_its_coco_id():
    with closing(Plan()) as plan:
        for number in (1, 42):
            plan.add_item(Item(f"COCO_val2014_{number:012d}.jpg", "", ""))
        [item] = items_of(plan, Record("1", coco_id=42), True).values()
    assert item.name == "COCO_val2014_000000000042.jpg"
