import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import webdataset

import sgparse
from pretrain.common.errors import InputError
from pretrain.corpora.records import Record
from pretrain.shards import reader
from pretrain.shards.catalog import indexes_of
from pretrain.shards.reader import Shards
from pretrain.shards.storage import reading
from tests.support import make_shards, random_regions, run_process, scene_captions

CAPTIONS = [['a café, 猫 and "quotes"', "a red cup"], [], *scene_captions(14)]


@pytest.fixture
def folder(shards, tmp_path):
    return Path(shutil.copytree(shards.folders[0], tmp_path / "copy"))


def test_what_was_written_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "INDEX_BYTES_PER_SET", 1)
    monkeypatch.setattr(reading, "MAX_OPEN_FILES", 2)
    shards = make_shards(tmp_path, CAPTIONS)
    rng = np.random.default_rng(0)
    for image in range(len(CAPTIONS)):
        np.testing.assert_equal(vars(shards.regions(image)), vars(random_regions(rng)))
    pairs = [(image, text) for image, texts in enumerate(CAPTIONS) for text in texts]
    assert shards.caption_count == len(pairs)
    for number, (image, text) in enumerate(pairs):
        assert shards.images_of([number])[0] == image
        assert sgparse.Graph.from_dict(shards.graph(number)) == sgparse.parse(text)
    assert pickle.loads(pickle.dumps(shards)).graph(3) == shards.graph(3)


def test_stock_webdataset_reads_a_sample_per_image(tmp_path):
    records = [Record(f"img.{number}") for number in range(len(CAPTIONS))]
    shards = make_shards(tmp_path, CAPTIONS, records=records)
    tars = [str(path) for path in sorted(tmp_path.glob("*.tar"))]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert [sample["json"]["id"] for sample in samples] == [record.id for record in records]
    assert [[graph["text"] for graph in sample["captions.json"]] for sample in samples] == CAPTIONS
    features = safetensors.numpy.load(samples[9]["regions.safetensors"])["features"]
    np.testing.assert_array_equal(features, shards.regions(9).features)


def test_the_fingerprint_follows_the_content(tmp_path):
    first, again, other = (
        make_shards(tmp_path / str(n), CAPTIONS, seed=seed) for n, seed in enumerate((0, 0, 1))
    )
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_a_flipped_bit_is_caught_and_named(folder):
    content = bytearray((folder / "shard-00001.tar").read_bytes())
    content[content.index(b'"features"') + 400] ^= 1
    (folder / "shard-00001.tar").write_bytes(content)
    with pytest.raises(InputError, match=r"shard-00001\.tar: image 7 is damaged"):
        Shards([folder]).regions(7)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("shard-00002.tar", 1024, "has 1024 bytes"),
        ("shard-00002.index.npz", 99, "damaged"),
        ("manifest.json", 9, "JSON"),
    ],
)
def test_a_file_cut_short_is_named(folder, name, size, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:size])
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        Shards([folder]).regions(19)


def test_a_later_format_is_refused(folder):
    (folder / "manifest.json").write_text(json.dumps({"format_version": 9}))
    with pytest.raises(InputError, match="format version 9 is newer"):
        Shards([folder])


def test_sets_of_different_extractors_do_not_mix(shards, tmp_path):
    make_shards(tmp_path, CAPTIONS, identity="other")
    with pytest.raises(InputError, match=r"'random'.*'other'"):
        Shards([*shards.folders, tmp_path])


def test_an_index_is_mapped_and_keeps_no_file_open(folder):
    (shard, *_), open_files = Shards([folder]).sets[0], psutil.Process().num_fds()
    (index,) = indexes_of([shard])
    assert psutil.Process().num_fds() == open_files
    assert str(shard.index_file) in Path("/proc/self/maps").read_text()
    np.testing.assert_equal(index, dict(np.load(shard.index_file)))
    del index
    assert str(shard.index_file) not in Path("/proc/self/maps").read_text()


def test_the_captions_of_images_come_in_the_order_asked_for(tmp_path):
    shards, images = make_shards(tmp_path, CAPTIONS), [15, 1, 0, 8, 15]
    texts = [[graph["text"] for graph in shards.graphs_of(own)] for own in shards.captions_of(images)]
    assert texts == [CAPTIONS[image] for image in images]


def test_two_readers_keep_within_a_low_limit_on_open_files(tmp_path):
    for number in range(100):
        (tmp_path / str(number)).write_bytes(bytes([number]))
    script = """
import pathlib, resource, sys
from pretrain.shards.storage.reading import Extent, ExtentReader
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
extents = [Extent(path, 0, 1) for path in pathlib.Path(sys.argv[1]).iterdir()]
readers = ExtentReader(), ExtentReader()
print(sum(byte[0] for reader in readers for byte in reader.read(extents)))
"""
    assert run_process(sys.executable, "-c", script, tmp_path).out == f"{2 * sum(range(100))}\n"
