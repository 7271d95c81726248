import gzip
import json
import logging

import pytest

from pretrain.common.errors import InputError
from pretrain.common.migrations import rules_of
from pretrain.corpora.lists import read_image_list
from pretrain.corpora.records import Record
from pretrain.shards.exclusion import excluded_images
from pretrain.shards.reader import Shards
from tests.support import make_shards, shared

SETS = {
    "coco": [Record(str(n), f"COCO_val2014_{n:012d}.jpg", coco_id=n) for n in (3, 42, 73)],
    "vg": [Record("3", "3.jpg"), Record("42", "42.jpg", coco_id=73), Record("2375", "2375.jpg", coco_id=42)],
    "cc": [
        Record("000000042", "00000/000000042.jpg"),
        Record("a.b", "train/1.jpg"),
        Record("c", "test/1.jpg"),
    ],
    "features": [Record("42"), Record("dog")],
}
NAMES = [f"{name} {record.id}" for name, records in SETS.items() for record in records]


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    for name, records in SETS.items():
        make_shards(root / name, [[]] * len(records), records=records)
    return Shards([root / name for name in SETS])


@pytest.fixture
def file_of(tmp_path):
    def write(content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "list").write_bytes(text.encode())
        return tmp_path / "list"

    return write


@pytest.fixture
def dropped(sets, file_of):
    return lambda content: [NAMES[number] for number in excluded_images(sets, [file_of(content)])]


@pytest.fixture
def messages(caplog, monkeypatch):
    logger = logging.getLogger("pretrain.shards.exclusion")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    return lambda: caplog.text


@pytest.mark.parametrize(
    "content",
    [
        {"questions": [{"image_id": 42, "question_id": 3}]},
        {"annotations": [{"image_id": "42"}]},
        [{"image_id": 42.0}],
        [{"img_id": "COCO_val2014_000000000042"}],
        [42],
        {"images": [{"id": 1, "file_name": "000000000042.jpg"}], "annotations": [{"image_id": 1}]},
        {
            "images": [
                {"filename": "COCO_val2014_000000000042.jpg", "split": "test", "sentences": []},
                {"filename": "COCO_val2014_000000000003.jpg", "split": "restval", "sentences": []},
            ]
        },
        "42",
        "\ufeffHeld out in 2014\r\n\r\nimage_id\r\n 42 \r\n,,\r\n",
        "42.0;\r",
        "Held out\nquestion_id;Image ID\n3;42\n",
        "val2014/COCO_val2014_000000000042.jpg 42\n",
        "val2014\\COCO_val2014_000000000042.JPG\n",
        'id,file\n3,"COCO_val2014_000000000042.jpg"\n',
        "COCO_val2014_000000000042.jpg#0\tA dog, a cat, and a cow.\n",
    ],
)
def test_a_coco_image_goes_from_every_set_but_its_namesakes_stay(dropped, content):
    assert dropped(content) == ["coco 42", "vg 2375", "features 42"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("3", ["coco 3"]),
        ("3.jpg", ["vg 3"]),
        ("VG_100K/2375.jpg", ["coco 42", "vg 2375"]),
        ("/data/test/1.jpg", ["cc c"]),
        ("1.jpg", ["cc a.b", "cc c"]),
        ("a.b", ["cc a.b"]),
        ("000000042", ["cc 000000042"]),
        ("photos/dog.png", ["features dog"]),
    ],
)
def test_other_names(dropped, name, expected):
    assert dropped(name) == expected


def test_row_numbers_of_downloads_count_only_for_a_list_of_nothing_else(tmp_path, file_of):
    records = [Record(str(row), str(row), url=f"http://photos.invalid/{row}.jpg") for row in range(9)]
    shards = make_shards(tmp_path / "sbu", [[]] * 9, records=records)
    with pytest.raises(InputError, match="excludes nothing"):
        excluded_images(shards, [file_of([3, 8, 391895])])
    assert excluded_images(shards, [file_of([3, 8])]).tolist() == [3, 8]


def test_the_log_has_the_counts_and_the_names_without_an_image(dropped, messages):
    dropped("73")
    assert "vg: data.exclude drops 1 of 3 images" in messages() and "WARNING" not in messages()
    dropped("73\nabsent.jpg")
    assert "1 of its 2 names match no image" in messages()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("absent.jpg\n999", "excludes nothing: 999, absent.jpg"),
        ("2375", "may be COCO ids or the ids of .*vg"),
    ],
)
def test_a_list_that_cannot_work_is_refused_unless_the_run_is_older_or_the_user_insists(
    sets, file_of, content, message
):
    with pytest.raises(InputError, match=f"list: .*{message}"):
        excluded_images(sets, [file_of(content)])
    assert not len(excluded_images(sets, [file_of(content)], allow_overlap=True))
    with rules_of(1):
        assert not len(excluded_images(sets, [file_of(content)]))


def test_a_number_of_two_kinds_is_refused_unless_coco_itself_is_there(sets, file_of):
    with pytest.raises(InputError, match="may be COCO ids"):
        excluded_images(Shards([sets.folders[1]]), [file_of("42")])
    assert excluded_images(
        Shards([sets.folders[1]]), [file_of("COCO_val2014_000000000042.jpg")]
    ).tolist() == [2]


@pytest.mark.parametrize("with_coco", [False, True])
@pytest.mark.parametrize("content", ["3\n42\n73", "COCO_val2014_000000000073.jpg"])
def test_cocos_images_cannot_be_kept_out_of_visual_genome_without_its_coco_ids(
    sets, tmp_path, file_of, content, with_coco
):
    make_shards(tmp_path / "vg", [[]] * 3, records=[Record(str(n), f"{n}.jpg") for n in (1, 3, 2375429)])
    shards = Shards([tmp_path / "vg", *sets.folders[:with_coco]])
    with pytest.raises(InputError, match=r"vg has no COCO ids.*image_data\.json"):
        excluded_images(shards, [file_of(content)])
    assert excluded_images(shards, [file_of("2375429")]).tolist() == [2]


def test_cocos_names_of_2017_are_found_by_their_numbers(tmp_path, file_of):
    shards = make_shards(
        tmp_path / "a", [[]] * 2, records=[Record(f"{n:012d}", f"{n:012d}.jpg") for n in (9, 42)]
    )
    assert excluded_images(shards, [file_of("42")]).tolist() == [1]


def test_copies_go_too_by_bytes_and_coco_id_but_not_from_an_older_run(tmp_path, file_of):
    records = [
        Record("a", "a.jpg", digest=1),
        Record("b", "b.jpg", digest=1, coco_id=5),
        Record("c", "c.jpg", digest=2, coco_id=5),
        Record("d", "d.jpg", digest=3),
    ]
    shards = make_shards(tmp_path / "all", [[]] * 4, records=records)
    assert excluded_images(shards, [file_of("a.jpg")]).tolist() == [0, 1, 2]
    make_shards(tmp_path / "test", [[]], records=[Record("other", "other.png", digest=3)])
    assert excluded_images(shards, [tmp_path / "test"]).tolist() == [3]
    with rules_of(1):
        assert excluded_images(shards, [file_of("a.jpg")]).tolist() == [0]
        assert excluded_images(shards, [file_of("b.jpg")]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "names no image"),
        ("a,b\n1,42\n", "line 2: cannot tell the image from '1 . 42'"),
        ('image_id\n"391,895"\n', "line 2: cannot tell"),
        ("3.9E+05", "line 1: cannot tell"),
        ('// held out\n{"questions": [{"image_id": 42}]}', "line 1 column 1"),
        ("1 42\n", "line 1: cannot tell"),
        ('{"questions": [\n{"image_id": 4', "line 2 column 15"),
        ({"info": {}}, "has no key for the image"),
        ([{"image_id": 1}, {"id": 2}], "entry 1: names no image"),
        ([{"image_id": None}], "entry 0: names no image"),
        ("4\x002\x00", "not UTF-8"),
    ],
)
def test_bad_lists_are_refused(file_of, content, message):
    with pytest.raises(InputError, match=f"list: .*{message}"):
        read_image_list(file_of(content))


def test_json_lines_and_compressed_lists(tmp_path):
    (tmp_path / "list.jsonl").write_text('{"image_id": 42}\n{"image_id": "dog.jpg"}\n')
    (tmp_path / "list.txt.gz").write_bytes(gzip.compress(b"42\ndog.jpg\n"))
    assert (
        read_image_list(tmp_path / "list.jsonl")
        == read_image_list(tmp_path / "list.txt.gz")
        == {"42", "dog.jpg"}
    )


def test_a_compressed_list_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "list.gz").write_bytes(gzip.compress(b"1\n2\n")[:-9])
    with pytest.raises(InputError, match=r"list\.gz: .*ended"):
        read_image_list(tmp_path / "list.gz")


def test_real_lists():
    karpathy = read_image_list(shared("formats/karpathy/karpathy_test_images.txt"))
    assert len(karpathy) == 5000 and "val2014/COCO_val2014_000000253964.jpg" in karpathy
    assert len(read_image_list(shared("coco/vqa_test_questions.json"))) == 1000


@pytest.mark.parametrize(
    "content", [{"a.jpg": ["A dog."]}, {"img_fn": "a.jpg", "img_id": "val-0"}], ids=["keys", "vcr"]
)
def test_the_files_of_other_commands_name_their_images(file_of, content):
    assert read_image_list(file_of(content)) == {"a.jpg"}
