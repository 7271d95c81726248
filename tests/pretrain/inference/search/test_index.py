"""`index`: bringing one up to date, resuming it, and refusing what is not whole."""

import multiprocessing
import os
import shutil
import signal
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.support.shard_sets import Sample, write_shards
from pretrain import Siglip
from pretrain.cli import main
from pretrain.common.errors import InputError
from pretrain.common.files import locked
from pretrain.corpora.records import Record
from pretrain.inference.index import Index
from pretrain.inference.indexing import _listing_hash, embed_in_parts
from pretrain.shards.reader import Shards
from tests.dual_encoders import blotches, write_dual_encoder
from tests.pretrain.inference.search.helpers import NAMES, assert_holds, read_csv, rows_of
from tests.support import run_on_ranks


def test_a_second_run_embeds_only_what_is_new_or_changed(
    run, corpus, model, images, extracted, tmp_path, monkeypatch
):
    def update(*source):
        extracted.clear()
        summary = run("index", *source, "--out", tmp_path / "index")
        return {name: count for name, count in summary.items() if count}, sum(extracted)

    assert update("--images", images) == ({"images": 7, "added": 7}, 7)
    assert update("--shards", corpus.shards) == ({"images": 7, "unchanged": 7}, 0)
    os.utime(images / "p0.png", (0, 0))
    blotches(20).save(images / "p3.png")
    blotches(21).save(images / "new é.png")
    assert update("--images", images) == ({"images": 8, "added": 1, "changed": 1, "unchanged": 6}, 2)
    assert_holds(tmp_path / "index", model, images)
    with monkeypatch.context() as patch:
        patch.setattr("pretrain.sharding.sources.Item.content", lambda item: pytest.fail("a file was read"))
        assert update("--images", images) == ({"images": 8, "unchanged": 8}, 0)

    (images / "p1.png").unlink()
    (images / "broken.jpg").write_bytes(b"no image")
    counts = {"images": 7, "unchanged": 7, "unreadable_images": 1, "no_longer_found": 1}
    assert update("--images", images) == (counts, 0)
    (other := tmp_path / "other").mkdir()
    blotches(22).save(other / "p2.png")
    before = rows_of(tmp_path / "index")
    assert update("--images", other) == ({"images": 8, "added": 1}, 1)
    np.testing.assert_equal(rows_of(tmp_path / "index")[:8], before)
    for file in (tmp_path / "index").iterdir():
        assert (
            b"private-folder" not in file.read_bytes()
            and os.fsencode(corpus.folder.name + "/") not in file.read_bytes()
        )


def test_a_file_that_is_gone_is_found_no_more_until_it_comes_back(
    run, images, extracted, tmp_path, monkeypatch
):
    def found():
        run("index", "--images", images, "--out", tmp_path / "index")
        flags = ["--index", tmp_path / "index"]
        run("classify", *flags, "--labels", "cat", "dog", "--out", tmp_path / "labels.csv")
        names = sorted(hit["image"] for hit in run("search", "a cat", *flags))
        assert names == sorted(row["image"] for row in read_csv(tmp_path / "labels.csv"))
        return names

    monkeypatch.setattr("pretrain.inference.search._ROWS_AT_ONCE", 2)
    assert found() == NAMES
    for name in NAMES[1:4]:
        (images / name).rename(tmp_path / name)
    (images / "p4.png").rename(images / "renamed.png")
    assert found() == ["p0.png", "p5.png", "p6.png", "renamed.png"]
    extracted.clear()
    (tmp_path / "p1.png").rename(images / "p1.png")
    blotches(20).save(images / "p2.png")
    assert found() == ["p0.png", "p1.png", "p2.png", "p5.png", "p6.png", "renamed.png"]
    assert sum(extracted) == 1


def test_a_file_that_is_edited_during_a_run_is_embedded_again(run, model, images, tmp_path, monkeypatch):
    flags, embed = ["--images", images, "--out", tmp_path / "index"], Siglip.vectors_of_regions
    with monkeypatch.context() as patch:
        patch.setattr(
            Siglip, "vectors_of_regions", lambda *given: blotches(20).save(images / "p3.png") or embed(*given)
        )
        run("index", *flags)
    assert run("index", *flags)["changed"] == 1
    assert_holds(tmp_path / "index", model, images)


def test_ranks_that_see_equally_many_other_images_are_refused(corpus, model, tmp_path):
    shards = Shards([corpus.shards])
    samples = [Sample(Record(f"q{number}"), shards.regions(number), []) for number in range(7)]
    write_shards(tmp_path / "other", samples, corpus="other", extractor=shards.extractor, skipped={})
    of_other_rank = _listing_hash(Shards([tmp_path / "other"]))
    ranks = SimpleNamespace(count=2, gather=lambda own: [own, of_other_rank])
    assert of_other_rank != _listing_hash(shards) == _listing_hash(Shards([corpus.shards]))
    with pytest.raises(InputError, match="the ranks find different images"):
        next(embed_in_parts(model, shards, np.arange(7), ranks, 1))


def test_the_paths_and_tokens_of_older_shards_are_not_stored(run, corpus, tmp_path):
    shards = Shards([corpus.shards])
    names = ["/home/me/cam1/1.jpg", "/home/me/cam2/1.jpg", "https://me:secret@example.org/a.jpg?key=secret"]
    samples = [Sample(Record(name), shards.regions(number), []) for number, name in enumerate(names)]
    write_shards(tmp_path / "old", samples, corpus="old", extractor=shards.extractor, skipped={})
    run("index", "--shards", tmp_path / "old", "--out", tmp_path / "index")
    stored = [name.partition("#")[0] for name, _ in rows_of(tmp_path / "index")]
    assert stored == ["cam1/1.jpg", "cam2/1.jpg", "https://example.org/a.jpg"]


def test_a_killed_run_loses_only_its_last_part(run, command, corpus, model, extracted, tmp_path, monkeypatch):
    flags, commit = ["--images", corpus.images, "--out", tmp_path / "index"], Index.commit

    def die_before_the_second_part_counts(index):
        if index.image_count > 3:
            raise KeyboardInterrupt
        commit(index)

    monkeypatch.setattr("pretrain.inference.indexing.IMAGES_PER_SLOW_PART", 3)
    with monkeypatch.context() as patch:
        patch.setattr(Index, "commit", die_before_the_second_part_counts)
        assert command("index", *flags).status == 130
    vectors = tmp_path / "index/vectors.npy"
    os.truncate(vectors, vectors.stat().st_size - 70)
    command("search", "a cat", "--index", tmp_path / "index").refused(tmp_path / "index", "3 of its 7 images")
    extracted.clear()
    assert run("index", *flags)["added"] == sum(extracted) == 4
    assert_holds(tmp_path / "index", model, corpus.images)


@pytest.mark.slow
def test_a_run_that_is_killed_at_any_write_ends_in_the_same_index(run, corpus, index, tmp_path, monkeypatch):
    def die_at(write, flags):
        writes, fsync = count(), os.fsync
        os.fsync = lambda file: signal.raise_signal(signal.SIGKILL) if next(writes) == write else fsync(file)
        torch.set_num_threads(1)  # the parent's threads are not in a fork
        os._exit(main(["index", "siglip", *map(str, flags)]))

    monkeypatch.setattr("pretrain.inference.indexing.IMAGES_PER_PART", 4)
    kept = []
    for write in count():
        flags = ["--shards", corpus.shards, "--out", folder := tmp_path / str(write)]
        child = multiprocessing.get_context("fork").Process(target=die_at, args=(write, flags))
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        kept.append(run("index", *flags)["unchanged"])
        for name in ("vectors.npy", "images.jsonl", "keys.npy", "manifest.json"):
            assert (folder / name).read_bytes() == (index / name).read_bytes()
    assert child.exitcode == 0 and kept == sorted(kept) and set(kept) == {0, 4, 7}


@pytest.mark.parametrize("name", ["vectors.npy", "images.jsonl", "keys.npy", "manifest.json"])
def test_an_index_that_is_cut_short_is_refused(name, command, corpus, index, tmp_path):
    file = shutil.copytree(index, tmp_path / "index") / name
    for size in (file.stat().st_size - 2, 20, 0):
        os.truncate(file, size)
        command("search", "a cat", "--index", file.parent).refused(file)
    command("index", "--shards", corpus.shards, "--out", file.parent).refused(file)


def test_what_is_no_index_of_this_model_is_refused(vil_pretrain, command, corpus, index, shards, tmp_path):
    other = write_dual_encoder(tmp_path / "other", seed=1)
    for model in ([corpus.folder / "untrained"], ["siglip", "--weights", other]):
        vil_pretrain("search", *model, "a cat", "--index", index).refused(index, "another model")
        vil_pretrain("index", *model, "--images", corpus.images, "--out", index).refused(
            index, "another model"
        )
    trained_index = corpus.folder / "trained-index"
    vil_pretrain("search", corpus.folder / "untrained", "a cat", "--index", trained_index).refused(
        "another model"
    )
    assert vil_pretrain("search", "siglip", "a cat", "--index", index).status == 0
    command("search", "a cat", "--index", corpus.shards).refused("no index here")
    command("index", "--images", corpus.images, "--out", other).refused("is not empty")
    command("index", "--shards", *shards.folders, "--out", tmp_path / "new").refused("--extractor siglip")
    with locked(index):
        command("index", "--shards", corpus.shards, "--out", index).refused("another job")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_two_ranks_write_the_same_index(corpus, tmp_path):
    arguments = ["pretrain", "index", corpus.folder / "trained", "--shards", corpus.shards, "--json"]
    done = run_on_ranks(2, "--module", *arguments, "--out", tmp_path / "index")
    assert done.out.count('"added": 7') == 1
    for ours, alone in zip(
        rows_of(tmp_path / "index"), rows_of(corpus.folder / "trained-index"), strict=True
    ):
        assert ours[0] == alone[0] and np.allclose(ours[1], alone[1], atol=1e-3)


def test_images_of_one_name_in_several_folders_are_told_apart(run, command, corpus, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second/camera", tmp_path / "third/camera"]
    flags = ["--index", tmp_path / "index"]
    for number, folder in enumerate(folders):
        folder.mkdir(parents=True)
        blotches(30 + number).save(folder / "p0.png")
        assert run("index", "--images", folder, "--out", tmp_path / "index")["added"] == 1
    blotches(40).save(folders[1] / "p0.png")
    for folder in folders:
        counts = run("index", "--images", folder, "--out", tmp_path / "index")
        assert (counts["images"], counts["changed"]) == (3, int(folder == folders[1]))
    found = [run("search", "--like", folder / "p0.png", *flags)[0]["image"] for folder in folders]
    assert found == ["p0.png", "camera/p0.png", "camera-2/p0.png"]

    picture = ["--images", folders[1], "--picture", tmp_path / "best.png", "--top", 1]
    assert run("search", "--like", folders[1] / "p0.png", *flags, *picture)
    command("search", "--like", folders[0] / "p0.png", *flags, *picture).refused("p0.png is another image")


def test_images_of_one_name_in_several_shard_sets_are_told_apart(run, corpus, tmp_path):
    shards = Shards([corpus.shards])
    samples = [Sample(Record("p0", "p0.png", digest=1), shards.regions(0), [])]
    write_shards(tmp_path / "more", samples, corpus="more", extractor=shards.extractor, skipped={})
    both = ["--shards", corpus.shards, tmp_path / "more"]
    run("index", *both, "--out", tmp_path / "index")
    for source in (both, ["--index", tmp_path / "index"]):
        assert sorted(hit["image"] for hit in run("search", "a cat", *source)) == ["more/p0.png", *NAMES]
