import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.regions.importers import scan_lines
from pretrain.sharding import features
from pretrain.shards.format import read_manifest
from tests.pretrain.sharding.inputs import BOXES, DISTRIBUTIONS, FEATURES, LABELS, row, stored, write_npz
from tests.support import shared, write_json


@pytest.fixture
def shard(vil_pretrain, tmp_path):
    def run(rows, *flags):
        (tmp_path / "features.tsv").write_bytes("\n".join(rows).encode())
        return vil_pretrain(
            "shard", "--features", tmp_path / "features.tsv", "--out", tmp_path / "out", "--json", *flags
        )

    return run


def coco_captions(folder, images):
    annotations = [{"image_id": image["id"], "caption": f"thing {image['id']}"} for image in images]
    return "--captions", write_json(folder / "captions.json", {"images": images, "annotations": annotations})


@pytest.mark.parametrize(
    ("columns", "class_scores", "class_count"),
    [(6, "none", 0), (7, "distribution", 30), (10, "label", 1601), (13, "distribution", 30)],
)
def test_each_layout(shard, tmp_path, columns, class_scores, class_count):
    assert shard([f"\ufeff{row(1, columns)}\r", "\r", f"{row('a.2', columns)}\r", ""]).status == 0
    info, images = read_manifest(tmp_path / "out").extractor, stored(tmp_path / "out")
    _, regions = images["a.2"]
    assert images.keys() == {"1", "a.2"}
    assert (info.feature_width, info.class_scores, info.class_count) == (10, class_scores, class_count)
    assert regions.image_size.tolist() == [640, 480]
    np.testing.assert_array_equal(regions.boxes, BOXES)
    np.testing.assert_array_equal(regions.features, FEATURES.astype(np.float16))
    if class_scores == "distribution":
        np.testing.assert_array_equal(regions.class_ids, np.argsort(-DISTRIBUTIONS)[:, :16])
    if class_scores == "label":
        np.testing.assert_array_equal(regions.class_ids[:, 0], LABELS + 1)


@given(st.lists(st.sampled_from(["", "a", "bb\tcccc"]), max_size=8), st.integers(1, 12))
def test_stretches_of_any_length_find_each_line_once(tmp_path_factory, lines, length):
    path = tmp_path_factory.mktemp("lines") / "rows.tsv"
    size = path.write_text("".join(f"{line}\n" for line in lines))
    found = [line for start in range(0, size, length) for line in scan_lines(path, start, start + length)]
    assert [path.read_text()[line.offset :][: line.length - 1] for line in found] == lines


def test_bad_rows_are_named_skipped_and_counted(shard, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "CHUNK_BYTES", 500)
    rows = [row(1)[:-9], row(1), row(2, features=FEATURES * 1e6), "", row(3), row(3), "4\tjunk", row(5)]
    outcome = shard(rows, "--workers", 1)
    assert stored(tmp_path / "out").keys() == {"1", "3", "5"}
    assert json.loads(outcome.out)["skipped"] == {"bad_rows": 3, "duplicates": 1}
    for fragment in ("line 1: features is cut", "line 3: features holds", "line 7: 2 tab"):
        assert fragment in outcome.err


def test_too_many_bad_rows_fail_the_job_unless_allowed(shard):
    rows = [*map(row, range(20)), *(row(n, features=FEATURES * np.nan) for n in range(20, 24))]
    shard(rows).refused("features.tsv", "4 bad rows among 24", "5%", "--max_damaged")
    assert json.loads(shard(rows, "--max_damaged", 0.2).out)["images"] == 20


def test_boxes_as_shares_of_the_image_are_refused(vil_pretrain, tmp_path):
    (folder := tmp_path / "features").mkdir()
    write_npz(folder / "1.npz", bbox=BOXES / BOXES.max())
    outcome = vil_pretrain("shard", "--features", folder, "--out", tmp_path / "out")
    assert outcome.status == 2
    assert "1.npz: its boxes are shares of the image's size" in outcome.err


def test_the_background_is_never_a_region_s_class(shard, tmp_path):
    (names := tmp_path / "names.txt").write_text("\n\n".join(f"class {number}" for number in range(29)))
    assert shard([row(1, 7)], "--class_names", names).status == 0
    _, regions = stored(tmp_path / "out")["1"]
    regions.class_ids = regions.class_ids.copy()
    regions.class_ids[0, :2] = 0, 7
    classes = regions.likeliest_classes(read_manifest(tmp_path / "out").extractor.class_names)
    assert classes.tolist() == [7, *(DISTRIBUTIONS[1:, 1:].argmax(1) + 1)]


def test_rows_join_captions_by_id_or_file_name(shard, tmp_path):
    images = [{"id": 42}, {"id": 1, "file_name": "dog.jpg"}, {"id": 2}]
    images.append({"id": 7, "file_name": "COCO_val2014_000000000007.jpg"})
    rows = [
        row(name, features=FEATURES + n)
        for n, name in enumerate(["dog", "other", "COCO_val2014_000000000042", 7])
    ]
    account = json.loads(shard(rows, *coco_captions(tmp_path, images)).out)
    assert account["skipped"] == {
        "rows_not_in_captions": 1,
        "missing_images": 1,
        "captions_of_skipped_images": 1,
    }
    assert {
        (*record.captions, record.coco_id, int(regions.features.min()))
        for record, regions in stored(tmp_path / "out").values()
    } == {("thing 1", None, 0), ("thing 42", 42, 2), ("thing 7", 7, 3)}


def test_visual_genomes_numbers_are_not_taken_for_cocos(shard, tmp_path):
    write_json(tmp_path / "image_data.json", [{"id": 1, "coco_id": None}, {"id": 2, "coco_id": 1}])
    regions = write_json(
        tmp_path / "regions.json", [{"id": n, "regions": [{"phrase": f"thing {n}"}]} for n in (1, 2)]
    )
    shard([row("COCO_train2014_000000000001")], "--captions", regions)
    [(record, _)] = stored(tmp_path / "out").values()
    assert (record.id, record.coco_id, record.captions) == ("2", 1, ["thing 2"])


@pytest.mark.parametrize("names", [[1], [1, 2, 3]])
def test_a_row_that_is_one_images_id_and_anothers_file_stops_the_job(shard, tmp_path, names):
    images = [{"id": number + 1, "file_name": f"{number}.jpg"} for number in range(3)]
    shard(map(row, names), *coco_captions(tmp_path, images)).refused("line 1", "is ambiguous")


def test_a_renumbered_coco_subset_is_not_joined_to_the_rows_of_its_new_ids(shard, tmp_path):
    captions = coco_captions(tmp_path, [{"id": 1, "file_name": "000000000042.jpg"}])
    shard([row(1), row(42)], *captions).refused("000000000042.jpg is ambiguous")
    assert shard([row(2), row(42)], *captions).status == 0


def test_a_file_of_another_kind_is_refused(shard):
    shard(["a caption\thttp://127.0.0.1/1.jpg"]).refused("features.tsv: line 1", "2 tab-separated")


class MakesFolderWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_npz_files_in_either_orientation_and_nothing_is_unpickled(vil_pretrain, tmp_path):
    folder, trap = tmp_path / "npz", np.array(MakesFolderWhenUnpickled(tmp_path / "unpickled"))
    folder.mkdir()
    write_npz(folder / "COCO_val2014_000000000042.jpg.npz", x=FEATURES.T, num_bbox=3)
    write_npz(folder / "img.1.npz", bbox=None, boxes=BOXES, info=trap)
    write_npz(folder / "pickled.npz", x=trap)
    write_npz(folder / "boxes_only.npz", x=None)
    (folder / "cut.npz").write_bytes((folder / "img.1.npz").read_bytes()[:300])
    outcome = vil_pretrain("shard", "--features", folder, "--out", tmp_path / "out", "--json")

    assert json.loads(outcome.out)["skipped"] == {"bad_rows": 3}
    for fragment in ("pickled.npz: is not", "boxes_only.npz: has no features", "cut.npz: is not"):
        assert fragment in outcome.err
    assert not (tmp_path / "unpickled").exists()
    images = stored(tmp_path / "out")
    assert {name: record.coco_id for name, (record, _) in images.items()} == {"42": 42, "img.1": None}
    for _, regions in images.values():
        assert regions.image_size.tolist() == [640, 480]
        np.testing.assert_array_equal(regions.boxes, BOXES)
        np.testing.assert_array_equal(regions.features, FEATURES.astype(np.float16))


def test_the_real_sample(vil_pretrain, tmp_path):
    names = ["--class_names", shared("formats/visual_genome/vg_objects_1600.txt")]
    names += ["--attribute_names", shared("formats/visual_genome/vg_attributes_400.txt")]
    assert (
        vil_pretrain("shard", "--features", shared("formats/bottom_up_tsv"), *names, "--out", tmp_path).status
        == 0
    )
    info, images = read_manifest(tmp_path).extractor, stored(tmp_path)
    record, regions = images["132417"]
    assert (len(images), record.coco_id) == (10, 132417)
    assert (regions.image_size.tolist(), regions.features.shape) == ([500, 333], (36, 2048))
    assert regions.boxes[0].tolist() == pytest.approx([0, 0, 361.8466, 216.9805])
    assert regions.features[0, :3].tolist() == pytest.approx([0.1324, 0.3992, 0.7011], abs=1e-3)
    assert (regions.class_ids[0, 0], regions.attribute_ids[0]) == (73, 7)
    assert (len(info.class_names), len(info.attribute_names)) == (1601, 401)
