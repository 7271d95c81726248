import base64
import json

import numpy as np
import pytest

from pretrain.shards.reader import Shards
from tests.support import shared, write_json

RNG = np.random.default_rng(0)
BOXES = RNG.uniform(0, 300, (3, 4)).astype("<f4")
FEATURES = RNG.uniform(size=(3, 10)).astype("<f4")
DISTRIBUTIONS = RNG.dirichlet(np.ones(30), 3).astype("<f4")
LABELS = np.array([0, 7, 28], "<i8")


def encoded(array):
    return base64.b64encode(array.tobytes()).decode()


def row(name, columns, features=FEATURES):
    tail = ["3", encoded(BOXES), encoded(features)]
    if columns < 10:
        fields = [name, "640", "480", *tail, encoded(DISTRIBUTIONS)]
    else:
        labelled = [encoded(LABELS), encoded(np.full(3, 0.5, "<f4"))]
        fields = [name, "480", "640", *labelled, *labelled, *tail, *[encoded(DISTRIBUTIONS)] * 3]
    return "\t".join(fields[:columns])


@pytest.fixture
def shard(vil_pretrain, tmp_path):
    def run(text, *flags):
        (tmp_path / "features.tsv").write_bytes(text.encode())
        return vil_pretrain(
            "shard", "--features", tmp_path / "features.tsv", "--out", tmp_path / "out", "--json", *flags
        )

    return run


@pytest.mark.parametrize(
    ("columns", "class_scores", "class_count"),
    [(6, "none", 0), (7, "distribution", 30), (10, "label", 1601), (13, "distribution", 30)],
)
def test_each_layout(shard, tmp_path, columns, class_scores, class_count):
    assert shard(f"\ufeff{row('1', columns)}\r\n\r\n{row('2', columns)}\r\n").status == 0
    shards = Shards([tmp_path / "out"])
    info, regions = shards.extractor, shards.regions(1)
    assert [record.id for record in shards.records()] == ["1", "2"]
    assert (info.feature_width, info.class_scores, info.class_count) == (10, class_scores, class_count)
    assert regions.image_size.tolist() == [640, 480]
    np.testing.assert_array_equal(regions.boxes, BOXES)
    np.testing.assert_array_equal(regions.features, FEATURES.astype(np.float16))
    if class_scores == "distribution":
        np.testing.assert_array_equal(regions.class_ids, np.argsort(-DISTRIBUTIONS)[:, :16])
    if class_scores == "label":
        np.testing.assert_array_equal(regions.class_ids[:, 0], LABELS + 1)


def test_bad_rows_are_named_skipped_and_counted(shard):
    rows = [row("1", 6), row("2", 6)[:-9], row("3", 6, FEATURES * 1e6), row("1", 6), "4\tjunk", row("5", 6)]
    outcome = shard("\n".join(rows))
    assert json.loads(outcome.out)["images"] == 2
    assert json.loads(outcome.out)["skipped"] == {"bad_rows": 4}
    for fragment in (
        "line 2: features is cut",
        "line 3: features holds",
        "line 4: a second",
        "line 5: 2 tab",
    ):
        assert fragment in outcome.err


def test_rows_join_captions_by_id_or_file_name(shard, tmp_path):
    images = [{"id": 42}, {"id": 1, "file_name": "dog.jpg"}, {"id": 2}]
    annotations = [{"image_id": 42, "caption": "a cat"}, {"image_id": 1, "caption": "a dog"}]
    captions = write_json(tmp_path / "captions.json", {"images": images, "annotations": annotations})
    rows = [row(name, 6) for name in ("dog", "other", "COCO_val2014_000000000042")]
    outcome = shard("\n".join(rows), "--captions", captions)
    assert json.loads(outcome.out)["skipped"] == {"rows_not_in_captions": 1, "missing_images": 1}
    shards = Shards([tmp_path / "out"])
    assert [shards.graph(number)["text"] for number in range(2)] == ["a dog", "a cat"]


def test_a_row_that_is_one_images_id_and_anothers_file_stops_the_job(shard, tmp_path):
    images = [{"id": number + 1, "file_name": f"{number}.jpg"} for number in range(3)]
    captions = write_json(tmp_path / "captions.json", {"images": images, "annotations": []})
    shard(row("1", 6), "--captions", captions).refused("line 1: image 1 is ambiguous")


def test_a_file_of_another_kind_is_refused(shard):
    shard("a caption\thttp://127.0.0.1/1.jpg\n").refused("features.tsv: line 1", "2 tab-separated")


def test_the_real_sample(vil_pretrain, tmp_path):
    names = ["--class_names", shared("formats/visual_genome/vg_objects_1600.txt")]
    names += ["--attribute_names", shared("formats/visual_genome/vg_attributes_400.txt")]
    assert (
        vil_pretrain("shard", "--features", shared("formats/bottom_up_tsv"), *names, "--out", tmp_path).status
        == 0
    )
    shards = Shards([tmp_path])
    regions = shards.regions(0)
    assert (shards.image_count, next(shards.records()).coco_id) == (10, 132417)
    assert (regions.image_size.tolist(), regions.features.shape) == ([500, 333], (36, 2048))
    assert (len(shards.extractor.class_names), len(shards.extractor.attribute_names)) == (1601, 401)
    assert (regions.boxes[:, 2:] <= regions.image_size).all()
