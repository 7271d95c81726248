"""Shuffling, workers, kills and parts."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from pretrain.shards.format import read_manifest
from tests.pretrain.sharding.inputs import FEATURES, file_bytes, row, stored, write_npz
from tests.support import ROOT, run_process, scene_captions

IMAGES = 120


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "rows.tsv").write_text("\n".join(row(n, features=FEATURES + n) for n in range(IMAGES)))
    lines = [f"{n}\t{texts[0]}\n" for n, texts in enumerate(scene_captions(IMAGES + 1))]
    (tmp_path / "captions.tsv").write_text("".join(["image\tcaption\n", *lines]))
    return [
        *("--features", tmp_path / "rows.tsv", "--captions", tmp_path / "captions.tsv"),
        *("--corpus", "test", "--images_per_shard", 40, "--workers", 1, "--json"),
    ]


@pytest.fixture
def shard(vil_pretrain, flags, tmp_path):
    return lambda out, *more: vil_pretrain("shard", *flags, "--out", tmp_path / out, *more)


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "pretrain", "shard", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_samples_are_shuffled_across_shards_and_keep_their_own_captions(shard, tmp_path):
    shard("out")
    images, captions = stored(tmp_path / "out"), scene_captions(IMAGES)
    assert [part.images for part in read_manifest(tmp_path / "out").shards] == [40, 40, 40]
    for ids in np.array(list(images), int).reshape(3, 40):
        assert np.bincount(ids // 40).min() >= 5
    for name, (record, regions) in images.items():
        assert (record.captions, int(regions.features.min())) == (captions[int(name)][:1], int(name))


def test_a_killed_job_resumes_to_the_same_bytes(shard, vil_pretrain, flags, tmp_path):
    archives, out = tmp_path / "npz", tmp_path / "out"
    archives.mkdir()
    for number in range(IMAGES):
        write_npz(archives / f"{number}.npz", x=FEATURES + number)
    flags[1] = archives
    unbroken = shard("unbroken")
    # Reading a pipe never ends, so the kill finds the job inside its last shard on any machine.
    stuck = archives / f"{max(list(stored(tmp_path / 'unbroken'))[80:])}.npz"
    kept = stuck.rename(tmp_path / "kept")
    os.mkfifo(stuck)
    with started(*flags, "--out", out, "--workers", 2) as process:
        while not (out / ".shard-00002.tar.draft").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        shard("out").refused("another job is writing")
        process.kill()
        process.communicate(timeout=120)  # returns only once the workers, which share the pipes, are gone too
    kept.replace(stuck)
    vil_pretrain("inspect", out).refused("has not finished")
    shard("out", "--features_name", "other").refused("begun with extractor imported ('bottom-up'")

    (out / "shard-00001.tar").write_bytes(b"damaged meanwhile")
    written_at = (out / "shard-00000.tar").stat().st_mtime_ns
    assert shard("out").out == unbroken.out
    assert (out / "shard-00000.tar").stat().st_mtime_ns == written_at
    assert file_bytes(out) == file_bytes(tmp_path / "unbroken")
    assert [path.name for path in out.glob(".*")] in ([], [".lock"])


def test_parts_that_run_together_form_the_corpus_of_one_job(shard, flags, tmp_path):
    whole = shard("whole")
    with (
        started(*flags, "--out", tmp_path / "parts", "--part", "1/3") as first,
        started(*flags, "--out", tmp_path / "parts", "--part", "2/3") as second,
        started(*flags, "--out", tmp_path / "parts", "--part", "3/3", "--workers", 2) as third,
    ):
        outputs = [process.communicate(timeout=600) for process in (first, second, third)]
    assert [process.returncode for process in (first, second, third)] == [0, 0, 0], outputs
    assert [out for out, _ in outputs].count(whole.out) == 1
    assert file_bytes(tmp_path / "parts") | {"manifest.json": 0} == file_bytes(tmp_path / "whole") | {
        "manifest.json": 0
    }
    assert read_manifest(tmp_path / "parts").shards == read_manifest(tmp_path / "whole").shards


def test_a_missing_part_is_named(shard, vil_pretrain, tmp_path):
    for part in ("4/4", "2/4"):
        outcome = shard("out", "--part", part)
    assert json.loads(outcome.out)["missing_parts"] == [1, 3]
    vil_pretrain("inspect", tmp_path / "out").refused("2 of its 4 parts: 1, 3;")

    (tmp_path / "out" / "shard-00001.index.npz").unlink()
    shard("out", "--part", "1/4")
    shard("out", "--part", "3/4").refused("shard-00001.tar", "--part 2/4 again")
    assert json.loads(shard("out", "--part", "2/4").out)["images"] == len(stored(tmp_path / "out")) == IMAGES


def test_parts_made_differently_are_refused(shard, flags):
    shard("out", "--part", "1/2")
    shard("out", "--part", "2/3").refused("2 parts, not 3")
    shard("out", "--part", "2/2", "--images_per_shard", 7).refused("images_per_shard 40, not 7")
    rows, captions = flags[1], flags[3]
    for path, changed in [
        (captions, captions.read_text() + "7\tone more\n"),
        (rows, "\n".join(row(n, features=FEATURES - n) for n in range(IMAGES))),
    ]:
        original = path.read_text()
        path.write_text(changed)
        shard("out", "--part", "2/2").refused("other images or captions")
        path.write_text(original)
    assert json.loads(shard("out", "--part", "2/2").out)["images"] == IMAGES


def test_finished_shards_stay_as_they_are(shard, tmp_path):
    first, before = shard("out"), file_bytes(tmp_path / "out")
    assert shard("out")[:2] == (0, first.out)
    shard("out", "--corpus", "other").refused("other finished shards")
    assert file_bytes(tmp_path / "out") == before


def test_a_shard_whose_images_are_all_damaged_is_left_out(shard, flags, tmp_path):
    flags[1].write_text("\n".join([row(1), row(2)[:-9]]))
    shard("out", "--images_per_shard", 1, "--max_damaged", 1)
    assert (list(stored(tmp_path / "out")), len(file_bytes(tmp_path / "out"))) == (["1"], 3)


def test_a_manifest_from_before_parts_and_counts_is_read(shard, tmp_path):
    shard("out")
    path = tmp_path / "out" / "manifest.json"
    content = json.loads(path.read_text())
    keys = ("format_version", "corpus", "extractor", "parser_version", "counts", "skipped", "shards")
    path.write_text(json.dumps({key: content[key] for key in keys}))
    assert len(stored(path.parent)) == IMAGES


@pytest.mark.slow
def test_the_benchmark_runs():
    done = run_process(
        sys.executable, "-m", "benchmarks.shard", "--rows", 3, "--captions", 10, "--growth", "--json"
    )
    result = json.loads(done.out)
    assert (result["rows"]["images"], result["usual"]["captions"], result["tenfold"]["captions"]) == (
        3,
        10,
        100,
    )
    assert {"images_per_cpu_second", "time_growth"} <= result.keys()
