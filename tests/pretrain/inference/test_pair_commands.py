import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.support.jobs import Job
from pretrain import PretrainingModel
from pretrain.inference.outputs import write_table
from tests.finetune.vqa.small import small_model
from tests.support import damage_image, write_json

PAIRS = [(f"p{number * 3 % 5}.png", "a " * (number % 4) + "star") for number in range(13)]


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def table(tmp_path):
    rows = [(number, *pair) for number, pair in enumerate(PAIRS)]
    return write_csv(tmp_path / "pairs.csv", ["Note", "image", "caption"], rows)


@pytest.fixture
def run(vil_pretrain, album):
    def run(command, *flags, model="model"):
        done = vil_pretrain(command, album.folder / model, *flags, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def damaged(album, tmp_path):
    folder = shutil.copytree(album.photos, tmp_path / "photos")
    (folder / "p1.png").write_bytes(b"not a picture")
    return folder


@pytest.mark.parametrize("source", ["shards", "images"])
def test_match_writes_the_rows_back_with_what_single_calls_give(
    run, album, table, tmp_path, source, extracted
):
    place = album.shards if source == "shards" else album.photos
    run("match", f"--{source}", place, "--captions", table, "--out", tmp_path / "s.csv", "--batch_size", 4)
    rows = read_csv(tmp_path / "s.csv")
    scores = [float(row.pop("match")) for row in rows]
    assert rows == read_csv(table)
    singles = [album.model.match(album.regions[name], caption) for name, caption in PAIRS]
    assert scores == pytest.approx(singles, abs=1e-4) and np.diff(sorted(singles)).mean() > 1e-3
    assert extracted == ([5] if source == "images" else [])


def test_match_takes_the_captions_that_shard_does(run, album, tmp_path):
    images = [{"id": 1, "file_name": "p0.png"}]
    annotations = [{"image_id": 1, "caption": caption} for caption in album.captions]
    expected = [album.model.match(album.regions["p0.png"], caption) for caption in album.captions]
    for path in (
        write_csv(tmp_path / "listed.csv", ["image", "caption"], [("p0.png", album.captions)]),
        write_json(tmp_path / "object.json", {"p0.png": album.captions}),
        write_json(tmp_path / "coco.json", {"images": images, "annotations": annotations}),
    ):
        run("match", "--shards", album.shards, "--captions", path, "--out", tmp_path / "s.csv")
        rows = read_csv(tmp_path / "s.csv")
        assert [float(row.pop("match")) for row in rows] == pytest.approx(expected, abs=1e-4)
        assert rows == [{"image": "p0.png", "caption": caption} for caption in album.captions]


def test_rows_without_a_result_are_empty_and_counted(run, album, damaged, tmp_path, extracted):
    rows = [
        ("p0.png", "a"),
        ("p1.png", "a"),
        ("gone.png", "a"),
        ("p2.png", " "),
        ("", "a"),
        (r".\P0.PNG", "a"),
    ]
    table = write_csv(tmp_path / "pairs.csv", ["image", "caption"], rows)
    counts = run("match", "--images", damaged, "--captions", table, "--out", tmp_path / "s.jsonl")
    scores = [json.loads(line)["match"] for line in (tmp_path / "s.jsonl").read_text().splitlines()]
    expected = pytest.approx(album.model.match(album.regions["p0.png"], "a"), abs=1e-4)
    assert scores == [expected, None, None, None, None, expected] and extracted == [1]
    causes = {"empty_texts": 1, "missing_images": 2, "unreadable_images": 1}
    assert counts == {"rows": 6, "rows_without_result": 4, "cut_texts": 0, **causes}

    run("embed", "--images", damaged, "--captions", table, "--out", tmp_path / "v.npz")
    vectors = np.load(tmp_path / "v.npz")
    assert np.isnan(vectors["vector"]).all(1).tolist() == [score is None for score in scores]
    assert vectors["image"].tolist() == [name for name, _ in rows]


def test_a_damaged_image_of_shards_costs_only_its_own_rows(run, album, tmp_path):
    damage_image(shards := shutil.copytree(album.shards, tmp_path / "shards"), 2)
    counts = run("embed", "--shards", shards, "--out", tmp_path / "v.npz")
    assert (counts["unreadable_images"], counts["rows_without_result"]) == (1, 2)
    assert np.isnan(np.load(tmp_path / "v.npz")["vector"]).all(1).nonzero()[0].tolist() == [4, 5]


def test_a_user_s_own_column_and_types_are_kept(run, album, tmp_path):
    row = {"id": 7, "image": "p0.png", "caption": "=a", "match": True, "box": [0.5, 2]}
    write_json(tmp_path / "pairs.jsonl", row)
    flags = ["--shards", album.shards, "--captions", tmp_path / "pairs.jsonl", "--out"]
    run("match", *flags, tmp_path / "s.jsonl")
    written = json.loads((tmp_path / "s.jsonl").read_text())
    assert 0 < written.pop("predicted_match") < 1 and written == row
    run("match", *flags, tmp_path / "s.csv")
    assert read_csv(tmp_path / "s.csv")[0]["caption"] == "'=a"


@pytest.mark.parametrize("model", ["model", "headless"])
def test_embed_has_a_row_for_each_pair_of_the_shards(run, album, tmp_path, model):
    run("embed", "--shards", album.shards, "--out", tmp_path / "v.npz", "--batch_size", 3, model=model)
    stored = np.load(tmp_path / "v.npz")
    pairs = list(zip(stored["image"].tolist(), stored["caption"].tolist(), strict=True))
    assert sorted(pairs) == [(name, caption) for name in album.regions for caption in album.captions]
    singles = [album.model.embed(album.regions[name], caption) for name, caption in pairs]
    assert stored["vector"].dtype == np.float32 and np.abs(stored["vector"] - singles).max() < 1e-4


def test_search_ranks_as_match_does_and_draws_the_best(run, album, damaged, tmp_path):
    scores = {name: album.model.match(regions, "a star") for name, regions in album.regions.items()}
    ranking = sorted(scores, key=scores.get, reverse=True)
    flags = ["--images", album.photos, "--picture", tmp_path / "best.png", "--top", 3, "--batch_size", 2]
    hits = run("search", "a star", "--shards", album.shards, *flags)
    assert hits == [{"image": name, "match": pytest.approx(scores[name], abs=1e-4)} for name in ranking[:3]]
    sheet = Image.open(tmp_path / "best.png")
    for place, name in enumerate(ranking[:3]):
        middle = Image.open(album.photos / name).resize((256, 171)).getpixel((128, 85))
        assert sheet.getpixel((8 + 264 * place + 128, 36 + 128)) == pytest.approx(middle, abs=8)
    ranking.remove("p1.png")
    assert [hit["image"] for hit in run("search", "a star", "--images", damaged)] == ranking


def test_predict_from_photographs(vil_finetune, album, damaged, tmp_path, extracted):
    table = write_csv(tmp_path / "q.csv", ["image", "question", "answer"], [(*pair, "red") for pair in PAIRS])
    flags = ["predict", album.folder / "vqa", "--images", damaged, "--questions", table, "--out"]
    assert "unreadable images" in vil_finetune(*flags, tmp_path / "a.csv").out and extracted == [4]
    rows = read_csv(tmp_path / "a.csv")
    assert list(rows[0]) == ["image", "question", "answer", "predicted_answer", "confidence"]
    for row, (name, question) in zip(rows, PAIRS, strict=True):
        found = {row["predicted_answer"]: float(row["confidence"])} if row["confidence"] else None
        single = album.vqa.answer(album.regions[name], question, top=1)
        assert found == (None if name == "p1.png" else pytest.approx(single, abs=1e-4))

    vil_finetune(*flags, tmp_path / "a.json").refused("p1.png")  # EvalAI's file owes every answer
    assert not (tmp_path / "a.json").exists()


def test_predict_shuffles_the_images_of_a_table(vil_finetune, album, tmp_path):
    asked = [{"question_id": n, "image_id": f"p{n}.png", "question": "What?"} for n in range(2)]
    flags = ["--shards", album.shards, "--questions", write_json(tmp_path / "q.json", {"questions": asked})]
    for name, further in [("true", []), ("shuffled", ["--shuffle_images"])]:
        vil_finetune("predict", album.folder / "vqa", *flags, *further, "--out", tmp_path / f"{name}.csv")
    true, shuffled = (read_csv(tmp_path / f"{name}.csv") for name in ("true", "shuffled"))
    assert true[0]["confidence"] == shuffled[1]["confidence"] != true[1]["confidence"]
    assert [row["image_id"] for row in shuffled] == ["p0.png", "p1.png"]


@pytest.mark.slow
def test_ranks_share_the_work(run, album, tmp_path):
    table = write_csv(tmp_path / "pairs.csv", ["image", "caption"], [("p0.png", "a"), ("p3.png", "the")] * 3)
    flags = ["--shards", album.shards, "--captions", table, "--json", "--out"]
    counts = run("match", *flags, tmp_path / "alone.csv")
    job = Job(["match", album.folder / "model", *flags, tmp_path / "shared.csv"], ranks=3).finish()
    alone, shared = (
        [float(row["match"]) for row in read_csv(tmp_path / f"{n}.csv")] for n in ("alone", "shared")
    )
    assert shared == pytest.approx(alone, abs=1e-5) and json.loads(job.out()) == counts

    search = ["a star", "--shards", album.shards, "--top", 4]
    job = Job(["search", album.folder / "model", *search, "--json"], ranks=2).finish()
    assert [hit["image"] for hit in json.loads(job.out())] == [hit["image"] for hit in run("search", *search)]


def test_no_output_replaces_an_input(vil_pretrain, vil_finetune, album, table, tmp_path):
    (tmp_path / "link.csv").symlink_to(table)
    model, shards, before = album.folder / "model", ["--shards", album.shards], table.read_bytes()
    for out in (table, tmp_path / "link.csv"):
        vil_pretrain("match", model, *shards, "--captions", table, "--out", out).refused("replace an input")
    predict = ["predict", album.folder / "vqa", *shards, "--questions", table]
    vil_finetune(*predict, "--out", table).refused("replace an input")
    vil_pretrain("embed", model, *shards, "--out", next(album.shards.glob("*.npz"))).refused("an input")
    search = ["search", model, "a", "--images", album.photos]
    vil_pretrain(*search, "--picture", album.photos / "p0.png").refused("an input")
    assert table.read_bytes() == before


def test_bad_input(vil_pretrain, album, table, damaged, tmp_path, shards):
    def match(*flags, model=album.folder / "model", rows=None, out="s.csv"):
        captions = table if rows is None else write_csv(tmp_path / "own.csv", ["image", "caption"], rows)
        return vil_pretrain("match", model, "--captions", captions, "--out", tmp_path / out, *flags)

    own = ["--shards", album.shards]
    match().refused("either --shards or --images")
    match(*own, out="s.xlsx").refused("must end in .csv")
    match("--shards", shards).refused("make shards that fit")
    match(*own, rows=[]).refused("own.csv: holds no pairs")
    match(*own, rows=[("gone.png", "a")]).refused("own.csv: none of its 1 images", "gone.png")
    match("--images", damaged, rows=[("p1.png", "a")]).refused("no row has both")
    match(*own, model=album.folder / "headless").refused("has no pretraining heads", "embed")
    match(*own, model=album.folder / "vqa").refused("is a vqa model, and has no matching head")
    small_model("updn").save_pretrained(tmp_path / "updn")
    match(*own, model=tmp_path / "updn").refused("architecture updn")
    vil_pretrain("evaluate", album.folder / "headless", *own).refused("has no pretraining heads")
    vil_pretrain("search", album.folder / "model", " ", *own).refused("the sentence is empty")
    vil_pretrain("search", album.folder / "model", "a", *own, "--picture", "x.png").refused("needs --images")

    diverged = PretrainingModel.from_pretrained(album.folder / "model")
    torch.nn.init.constant_(diverged.matching_decoder.bias[1:], torch.inf)
    diverged.save_pretrained(tmp_path / "diverged")
    match(*own, model=tmp_path / "diverged").refused("not finite")
    assert not (tmp_path / "s.csv").exists()


def test_texts_that_are_cut_are_counted_and_a_single_one_is_said_so(vil_pretrain, album, tmp_path):
    long = "a red star " * 12
    table = write_csv(
        tmp_path / "t.csv", ["image", "caption"], [("p0.png", text) for text in (long, "a", long)]
    )
    flags = ["--shards", album.shards, "--captions", table, "--out", tmp_path / "s.csv", "--json"]
    done = vil_pretrain("match", album.folder / "model", *flags)
    assert json.loads(done.out)["cut_texts"] == 2 and "2 texts are cut at 36 tokens" in done.err
    assert (
        "cut at 36 tokens"
        in vil_pretrain("search", album.folder / "model", long, "--shards", album.shards).err
    )
    assert [album.model.report_cut(["a " * words]) for words in (34, 35)] == [0, 1]


def test_one_long_caption_does_not_widen_the_others_and_is_still_whole(run, album, tmp_path):
    rows = [("p0.png", "a star")] * 99 + [("p1.png", long := "a big star " * 499 + "star")]
    table = write_csv(tmp_path / "t.csv", ["image", "caption"], rows)
    run("embed", "--shards", album.shards, "--captions", table, "--out", tmp_path / "v.npz")
    arrays = np.load(tmp_path / "v.npz")
    assert arrays["caption"].tolist() == ["a star"] * 99 + [long[:256]] and arrays["caption.99"] == long


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_match_reads_its_own_table_back_with_the_same_values(run, album, tmp_path, suffix):
    texts = [
        "=a star",
        "'-a star",
        '"a" star',
        'a "star',
        "a\tstar, a; star",
        "a\nstar",
        "@é",
        "-5",
        "007",
        "nan",
    ]
    rows = [(f"+{number}", "p0.png", text) for number, text in enumerate(texts)]
    write_table(source := tmp_path / "t.jsonl", ["-note", "image", "caption"], rows)
    for out in (tmp_path / f"first{suffix}", tmp_path / "second.jsonl"):
        run("match", "--shards", album.shards, "--captions", source, "--out", source := out)
    again = [json.loads(line) for line in source.read_text().splitlines()]
    assert [(row["-note"], row["image"], row["caption"]) for row in again] == rows
    assert [float(row["match"]) for row in again] == [row["predicted_match"] for row in again]
