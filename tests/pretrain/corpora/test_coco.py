import json

import pytest

from pretrain.corpora.coco import read_coco_captions
from pretrain.corpora.records import Record, image_id, records_of_folder
from pretrain.errors import InputError
from tests.support import shared, write_json

IMAGE = {"id": 42, "file_name": "COCO_val2014_000000000042.jpg"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (391895, "391895"),
        ("COCO_val2014_000000391895.jpg", "391895"),
        ("val2014/COCO_val2014_000000391895", "391895"),
        ("000000391895.JPG", "391895"),
        ("007.png", "007"),
        ("img.1", "img.1"),
        ("trip/img.1.jpeg", "trip/img.1"),
    ],
)
def test_image_ids(name, expected):
    assert image_id(name) == expected


def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path):
    content = {"images": [IMAGE], "annotations": [{"image_id": "42", "caption": "un café"}]}
    path = tmp_path / "captions.json"
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8-sig", newline="\r\n")
    assert read_coco_captions(path) == [Record("42", IMAGE["file_name"], ["un café"], coco_id=42)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": [IMAGE]}, "annotations: Field required"),
        (
            {"images": [IMAGE], "annotations": [{"image_id": 42, "caption": None}]},
            r"annotations\[0\].caption",
        ),
        ({"images": [IMAGE], "annotations": [{"image_id": 7, "caption": "x"}]}, "image_id 7 is not among"),
        ({"images": [IMAGE, {"id": 42, "file_name": "b.jpg"}], "annotations": []}, "id 42 names both"),
        ({"images": [IMAGE], "annotations": [{"image_id": 42, "caption": "x" * 10**6}]}, "at most"),
    ],
)
def test_faults_are_named_with_their_place(tmp_path, content, message):
    with pytest.raises(InputError, match=f"captions.json: .*{message}"):
        read_coco_captions(write_json(tmp_path / "captions.json", content))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"images": [\n{', "line 2"), (b'{"a": "\xff"}', "not UTF-8"), (b"[" * 10**5, "recursion limit")],
    ids=["cut short", "other encoding", "too deep"],
)
def test_unreadable_json(tmp_path, content, message):
    (tmp_path / "captions.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_coco_captions(tmp_path / "captions.json")


def test_a_folder_lists_its_images_at_any_depth(tmp_path):
    (tmp_path / "trip").mkdir()
    for name in ("a.JPG", "trip/a.png", "notes.txt", "._a.JPG"):
        (tmp_path / name).touch()
    assert [record.id for record in records_of_folder(tmp_path)] == ["a", "trip/a"]
    (tmp_path / "a.png").touch()
    with pytest.raises(InputError, match="both get the image id a"):
        records_of_folder(tmp_path)


def test_the_real_sample():
    records = read_coco_captions(shared("formats/coco_full_size/captions.json"))
    assert (len(records), sum(len(record.captions) for record in records)) == (40, 200)
    assert all(str(record.coco_id) == record.id for record in records)
