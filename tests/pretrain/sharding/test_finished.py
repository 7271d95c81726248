"""A new corpus from an old one."""

import json

import numpy as np
import pytest

import sgparse
from pretrain.corpora.records import Record
from pretrain.shards.format import read_manifest
from pretrain.shards.reader import Shards
from tests.pretrain.sharding.inputs import file_bytes, stored
from tests.support import damage_image, flip_bit, make_shards

CAPTIONS = [["a red cup", "a dog on a sofa"], [], *[[f"{number} cats on a mat"] for number in range(8)]]
RECORDS = [
    # Names that a second joining would mix up.
    Record("1", "a/1.jpg", coco_id=7),
    Record("2", "1.jpg", coco_id=7),
    *(Record(f"x{number}", url=f"http://127.0.0.1/{number}") for number in range(8)),
]


@pytest.fixture
def old(tmp_path, monkeypatch):
    """From a parser that found nothing."""
    with monkeypatch.context() as patch:
        patch.setattr(sgparse, "parse_many", lambda texts: map(sgparse.Graph, texts))
        patch.setattr(sgparse, "PARSER_VERSION", "old")
        make_shards(tmp_path / "old", CAPTIONS, records=RECORDS)
    return tmp_path / "old"


@pytest.fixture
def shard(vil_pretrain, old, tmp_path):
    return lambda out, *more: vil_pretrain("shard", "--shards", old, "--out", tmp_path / out, "--json", *more)


def test_captions_are_parsed_again_and_all_else_is_kept(shard, old, tmp_path):
    untouched = file_bytes(old)
    for part in ("2/2", "1/2"):
        assert shard("new", "--part", part).status == 0
    before, after = stored(old), stored(tmp_path / "new")
    assert before.keys() == after.keys()
    for name, (record, regions) in before.items():
        assert after[name][0] == record
        np.testing.assert_equal(vars(after[name][1]), vars(regions))
    new = Shards([tmp_path / "new"])
    for graph in new.graphs_of(range(10)):
        assert graph == sgparse.parse(graph["text"]).to_dict() and graph["objects"]
    [manifest] = new.manifests
    assert (manifest.corpus, manifest.extractor) == ("test", read_manifest(old).extractor)
    assert manifest.parser_version == sgparse.PARSER_VERSION
    assert b"".join(file_bytes(tmp_path / "new").values()).count(b'"url": "http://127.0.0.1/') == 8

    shard("old").refused("already holds other finished shards")
    shard("other", "--shards", "http://127.0.0.1/old").refused("from a local folder")
    shard("other", "--extractor", "grid").refused("only with --images")
    assert file_bytes(old) == untouched


def test_images_of_unknown_bytes_are_not_reported_as_identical(shard, old):
    assert {record.digest for record in Shards([old]).records()} == {0}
    assert json.loads(shard("new").out)["identical_images"] == 0


def test_other_captions_can_replace_the_old_ones(shard, tmp_path):
    (tmp_path / "cc.tsv").write_text("a new text\thttp://127.0.0.1/3\n")
    shard("new", "--captions", tmp_path / "cc.tsv")
    [(record, regions)] = stored(tmp_path / "new").values()
    assert record.captions == ["a new text"]
    np.testing.assert_equal(regions.features, stored(tmp_path / "old")["x3"][1].features)


def test_damage_is_not_copied_under_a_new_checksum(shard, old):
    tar = damage_image(old, 3)
    flip_bit(tar, tar.read_bytes().index(b"a red cup"))
    account = json.loads(shard("new").out)
    assert account["images"] == 8
    assert account["skipped"] == {"bad_rows": 1, "damaged_captions": 1, "captions_of_skipped_images": 1}
    flip_bit(tar, tar.read_bytes().index(b"000000002.json"))
    shard("other").refused("shard-00000.tar: is damaged")
