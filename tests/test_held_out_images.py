"""Whatever its name, no image that is validated on or excluded reaches the training of any task."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image

import sgparse
from benchmarks.support.shard_sets import Sample, write_shards
from pretrain.corpora.records import Record, image_id
from pretrain.detector.examples import read_splits
from pretrain.detector.spec import DetectorData
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from tests.finetune.small import COLOURS, SHAPES, task_of, write_csv
from tests.finetune.vqa import small as vqa
from tests.support import extractor_info, random_regions, write_json

ROLES = ["train"] * 4 + ["validate"] * 3 + ["exclude"] * 2
SPELLINGS = [str, lambda name: f"./{name}", lambda name: f"C:\\data\\{name}".replace("/", "\\"), str.upper]
BOXES = np.float32([[0, 0, 100, 100], [200, 0, 300, 100]])

scattered = given(
    roles=st.permutations(ROLES),
    links=st.lists(st.sampled_from(["bytes", "coco_id", "name"]), min_size=len(ROLES), max_size=len(ROLES)),
    spell=st.sampled_from(SPELLINGS),
)
few = settings(max_examples=6, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def two_records(image, link):
    """The same image under two names, with only `link` in common."""
    coco_id = 1000 + 7 * image
    files = {
        "bytes": (f"first/one{image}.jpg", f"other/two{image}.png"),
        "coco_id": (f"COCO_val2014_{coco_id:012}.jpg", f"genome/scan{image}.jpg"),
        "name": (f"cat{image}.png", f"resized/cat{image}.jpg"),
    }[link]
    return [
        Record(
            image_id(file),
            file,
            coco_id=coco_id if link == "coco_id" else None,
            digest=1 + 2 * image + copy * (link != "bytes"),
        )
        for copy, file in enumerate(files)
    ]


def caption(image):
    return f"a {COLOURS[image % 4]} {SHAPES[image // 4]}"


def write_set(folder, records):
    """Every feature of an image is its number plus one, so that any batch shows which images it holds."""
    regions = random_regions(np.random.default_rng(0), count=2)
    samples = (
        Sample(
            record,
            replace(regions, boxes=BOXES, features=np.full_like(regions.features, image + 1)),
            [sgparse.parse(caption(image))],
        )
        for image, record in records
    )
    write_shards(folder, samples, corpus=folder.name, extractor=extractor_info(), skipped={})
    return folder


def images_in(task):
    batch = task.batches[np.arange(3 * len(task.batches))]
    features = getattr(batch, "pairs", batch).regions.features
    return {round(value) - 1 for value in features.unique().tolist() if value}


def having(role, roles):
    return {image for image, own in enumerate(roles) if own == role}


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pretraining", "retrieval", "vqa", "grounding", "vcr"])
@few
@scattered
def test_no_task_trains_on_a_held_out_image(
    task, recipe, text_checkpoint, tmp_path_factory, roles, links, spell
):
    folder = tmp_path_factory.mktemp(task)
    firsts, copies = zip(*map(two_records, range(len(roles)), links), strict=True)
    trained, validated, excluded = (having(role, roles) for role in ("train", "validate", "exclude"))
    sets = [write_set(folder / "firsts", enumerate(firsts)), write_set(folder / "copies", enumerate(copies))]
    (listed := folder / "exclude.txt").write_text("\n".join(spell(copies[n].file) for n in excluded))
    flags = ["--data.shards", sets[1], "--data.exclude", listed, "--out", folder / "run"]

    if task in ("pretraining", "retrieval"):
        held = write_set(folder / "held", [(image, copies[image]) for image in validated])
        flags += ["--data.validation_shards", held]
        if task == "retrieval":
            built = task_of(task, sets[0], text_checkpoint, *flags)
        else:
            run = Run(read_recipe(PRETRAINING, ["--recipe", recipe, "--data.shards", sets[0], *flags]))
            built = PRETRAINING.build_task(run.recipe, run)
        assert images_in(built) == trained
        return

    def table(name, rows):
        header = ["image", "question", "phrase", "choices", "answer", "x1", "y1", "x2", "y2"]
        rows = ([file, text, text, "|".join(COLOURS), COLOURS[n % 4], *BOXES[0]] for n, file, text in rows)
        return write_csv(folder / name, header, *rows)

    def build(*further):
        if task == "vqa":
            small = [
                "--recipe",
                "updn",
                "--model.width",
                4,
                "--data.answers",
                write_json(folder / "a.json", COLOURS),
            ]
            return vqa.task_of(*small, "--data.shards", sets[0], *flags, *further)
        return task_of(task, sets[0], text_checkpoint, *flags, *further)

    key = "refs" if task == "grounding" else "questions"
    rows = [(n, record.file, caption(n)) for own in (firsts, copies) for n, record in enumerate(own)]
    training = [f"--data.{key}", table("train.csv", rows)]
    validation = table("val.csv", [(n, spell(copies[n].file), f"{caption(n).upper()}?") for n in validated])
    assert images_in(build(*training, f"--data.validation_{key}", validation)) == trained

    # An image that is held out takes both of its copies along.
    holding_out = build(*training, "--data.hold_out", 0.4)
    assert len(images_in(holding_out) - excluded) == 4 and len(holding_out.batches) == 2 * 4


@few
@scattered
def test_the_detector_trains_on_no_held_out_image(tmp_path_factory, roles, links, spell):
    folder, entries = tmp_path_factory.mktemp("genome"), []
    for image, link in enumerate(links):
        for copy in (0, 1):
            # The red tells the image, and the blue makes other bytes of it.
            colour, number = (image, 0, copy * (link != "bytes")), 1 + 2 * image + copy
            Image.new("RGB", (8, 8), colour).save(folder / f"{number}.png")
            coco_id = None if copy and link == "bytes" else 1000 + 7 * image
            entries.append({"image_id": number, "width": 8, "height": 8, "coco_id": coco_id})
    thing = {"object_id": 1, "x": 0, "y": 0, "w": 4, "h": 4, "names": ["cat"], "attributes": ["red"]}
    write_json(folder / "image_data.json", entries)
    for name in ("objects", "attributes"):
        write_json(
            folder / f"{name}.json", [{"image_id": each["image_id"], name: [thing]} for each in entries]
        )
    names = [spell(f"val2014/COCO_val2014_{1000 + 7 * image:012}.jpg") for image in having("exclude", roles)]
    (folder / "exclude.txt").write_text("\n".join(names))

    data = DetectorData(annotations=folder, images=folder, hold_out=0.4, exclude=[folder / "exclude.txt"])
    splits = read_splits(data)
    trained, validated = (
        {Image.open(example.file).getpixel((0, 0))[0] for example in part}
        for part in (splits.training, splits.validation)
    )
    assert trained and validated and not trained & validated
    assert trained | validated == set(range(len(roles))) - having("exclude", roles)
