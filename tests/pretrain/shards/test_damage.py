import json
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.common.errors import InputError
from pretrain.model.config import ModelConfig
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.recipes.schema import ShardsConfig
from pretrain.shards.damage import find_damage
from pretrain.shards.reader import Shards
from tests.support import damage_image, flip_bit, make_shards, scene_captions


@pytest.fixture
def folder(shards, tmp_path):
    return Path(shutil.copytree(shards.folders[0], tmp_path / "copy"))


def opened(folder, allowed):
    return ShardsConfig(shards=[folder], max_damaged_images=allowed).open(folder.parent / "run")


def samples_of(shards, tokenizer, positions):
    """The text and the boxes of each sample, and the count of stand-ins."""
    batch = PretrainingBatches(shards, tokenizer, ModelConfig(), ObjectivesConfig(), seed=0)[positions]
    parts = [
        [part.tolist() for part in values.split(stream.layout.grid.occupied.sum(1).tolist())]
        for values, stream in [(batch.text.token_ids, batch.text), (batch.regions.boxes, batch.regions)]
    ]
    return list(zip(*parts, strict=True)), batch.counts.get("replaced_samples")


def test_by_default_damage_names_the_shard_the_image_and_the_key(folder):
    tar = damage_image(folder, 9)
    with tarfile.open(tar) as members:
        key = members.getnames()[2 * 3].partition(".")[0]
    with pytest.raises(InputError, match=f"{tar}: image 9 is damaged.* key '{key}'"):
        opened(folder, 0).regions_or_none([3, 9])
    assert not (folder.parent / "run").exists()


def test_only_damaged_pairs_are_replaced_and_alike_in_any_batch(folder, shards, tokenizer):
    damage_image(folder, 9)
    tar = folder / "shard-00000.tar"
    flip_bit(tar, tar.read_bytes().index(b'"text"'))
    positions = np.arange(400)
    whole = PretrainingBatches(shards, tokenizer, ModelConfig(), ObjectivesConfig(), seed=0)
    images, captions, _ = whole.pairs_at(positions)
    spoilt = (images == 9) | (captions == 0)

    before, _ = samples_of(shards, tokenizer, positions)
    after, replaced = samples_of(opened(folder, 2), tokenizer, positions)
    assert [ours != theirs for ours, theirs in zip(after, before, strict=True)] == spoilt.tolist()
    assert replaced == spoilt.sum() > 20
    assert samples_of(opened(folder, 2), tokenizer, positions[::-3])[0] == after[::-3]


def test_all_processes_and_lives_of_a_run_share_one_allowance(folder):
    for image in (1, 9, 16):
        damage_image(folder, image)
    assert opened(folder, 2).regions_or_none([1]) == [None]  # as in a dry run
    assert not (folder.parent / "run").exists()
    (folder.parent / "run").mkdir()
    (folder.parent / "run" / "config.yaml").touch()
    first = opened(folder, 2)
    second = pickle.loads(pickle.dumps(first))
    assert [regions is None for regions in first.regions_or_none([0, 1, 1])] == [False, True, True]
    assert second.regions_or_none([1, 9]) == [None, None]
    with pytest.raises(InputError, match=r"image 16 is damaged.* makes 3 .*max_damaged_images is 2"):
        opened(folder, 2).regions_or_none([16])
    assert opened(folder, 3).regions_or_none([16, 1]) == [None, None]
    assert len(list((folder.parent / "run" / "damaged").iterdir())) == 3
    with pytest.raises(InputError, match="image 1 is damaged"):
        first.regions_of([1])


def test_a_corpus_of_nothing_but_damage_ends_the_run(tmp_path, tokenizer):
    make_shards(tmp_path / "one", [["a red star"]])
    damage_image(tmp_path / "one", 0)
    with pytest.raises(InputError, match="hardly an image"):
        samples_of(opened(tmp_path / "one", 5), tokenizer, np.arange(2))


def test_verify_names_every_fault_in_one_pass(vil_pretrain, tmp_path):
    shards = make_shards(tmp_path, scene_captions(35))
    size = sum(tar.stat().st_size for tar in tmp_path.glob("*.tar"))
    assert json.loads(vil_pretrain("inspect", shards, "--verify", "--json").out)["verified_bytes"] == size

    damage_image(tmp_path, 2), damage_image(tmp_path, 6)
    with tarfile.open(cut := tmp_path / "shard-00001.tar") as tar:
        boundary = tar.getmembers()[9].offset
    cut.write_bytes(cut.read_bytes()[:boundary])
    (tmp_path / "shard-00002.tar").unlink()
    flip_bit(tmp_path / "shard-00004.index.npz", 200)
    done = vil_pretrain("inspect", shards, "--verify")
    done.refused("shard-00000.tar: image 2 is damaged", "first of 5 faults")
    for fault in (
        "image 6 is",
        f"00001.tar: has {boundary} bytes",
        "00002.tar: No such",
        "00004.index.npz: is",
    ):
        assert fault in done.err
    vil_pretrain("inspect", shards).refused("shard-00002.tar: No such file")


@pytest.fixture(scope="module")
def one_tar(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("one"), [[], *scene_captions(2)]).sets[0]


@given(st.data())
def test_verify_finds_a_flipped_bit_anywhere_in_a_tar(one_tar, data):
    path = one_tar[0].tar
    with tarfile.open(path) as tar:
        member = data.draw(st.sampled_from(tar.getmembers()))
    ends = [member.offset_data, member.offset_data + member.size - 1]
    offset = data.draw(st.sampled_from(ends) | st.integers(*ends) | st.integers(0, path.stat().st_size - 1))
    flip_bit(path, offset)
    faults = list(find_damage(one_tar))
    flip_bit(path, offset)
    # What follows the digits of a header's own checksum means nothing to any reader.
    assert len(faults) == 1 or offset % tarfile.BLOCKSIZE == 155
    assert list(find_damage(one_tar)) == []


def test_a_shard_that_vanishes_during_a_run_is_never_skipped(folder):
    shards = opened(folder, 100)
    (folder / "shard-00001.tar").unlink()
    with pytest.raises(InputError, match=r"shard-00001\.tar: No such file"):
        shards.regions_or_none([9])
    with pytest.raises(InputError, match=r"shard-00001\.tar: No such file"):
        Shards([folder])
