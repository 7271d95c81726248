import csv
import gzip
import json
import os
import pickle

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from finetune import GroundingModel
from finetune.grounding.files import of_split, read_expressions
from finetune.grounding.metric import HIT, overlaps
from finetune.scoring import ABSENT
from finetune.training import choice_term
from pretrain.common.errors import InputError
from pretrain.corpora.columns import TableOptions
from pretrain.corpora.image_lists import read_image_list
from pretrain.corpora.layouts.coco_boxes import corners_of
from pretrain.regions.catalog import build_extractor
from pretrain.shards.exclusion import excluded_images
from tests.finetune.small import phrase_rows, small_model, task_of, training_flags, write_csv, write_jsonl
from tests.support import shared, write_json


def read(path, instances=None):
    return read_expressions(path, instances, TableOptions())


def test_the_metric_counts_the_published_hits():
    with gzip.open(shared("tasks/refcoco+/expressions.jsonl.gz")) as file:
        truths = [corners_of(each["bbox"]) for each in map(json.loads, file) if each["split"] == "testA"]
    with gzip.open(shared("tasks/refcoco+/lbyl_testA_results.json.gz")) as file:
        predictions = [each["pred_bbox"] for each in json.load(file).values()]
    assert (overlaps(predictions, truths[:5725]) >= HIT).sum() == 4225


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 4), min_size=2, max_size=2))
def test_overlap_is_the_share_of_common_pixels(bboxes):
    first, second = ({(x + i, y + j) for i in range(w) for j in range(h)} for x, y, w, h in bboxes)
    assert overlaps(*map(corners_of, bboxes)) == pytest.approx(
        len(first & second) / max(1, len(first | second))
    )


def test_the_real_pickle_reads_like_its_json():
    pickled, plain = (read(shared(f"tasks/refcoco+/refs(unc).{suffix}")) for suffix in ("p", "json"))
    assert [(e.image, e.phrase, e.box) for e in pickled] == [(e.image, e.phrase, e.box) for e in plain]
    first = pickled[0]
    assert (first.image, first.phrase) == ("COCO_train2014_000000000716.jpg", "man reaching")
    assert (first.box, first.image_size) == (pytest.approx((407.6, 133.24, 634.27, 323.57)), (640, 480))
    assert (
        sum(len(of_split(pickled, split, "")) for split in ("val", "testA", "testB")) == len(pickled) == 713
    )


@pytest.mark.parametrize(
    "table",
    [
        "image,phrase,x1,y1,x2,y2\na.jpg,the cat,10,20,40,60.5\n",
        "\ufeffFile;Expression;X;Y;Width;Height\r\na.jpg;the cat;10;20;30;40,5\r\n",
        "image,phrase,width,height,xmin,ymin,xmax,ymax\na.jpg,the cat,640,480,10,20,40,60.5\n",
        'image,phrase,box\na.jpg,the cat,"[10, 20, 30, 40.5]"\n',
        "image\tphrase\tbbox\na.jpg\tthe cat\t10 20 30 40.5\n",
        '{"image": "a.jpg", "phrase": "the cat", "box": [10, 20, 30, 40.5]}\n',
    ],
)
def test_a_table_gives_its_box_in_any_usual_way(table, tmp_path):
    (tmp_path / "table").write_text(table)
    [only] = read(tmp_path / "table")
    assert (only.image, only.phrase, only.box) == ("a.jpg", "the cat", (10, 20, 40, 60.5))


def test_a_list_of_phrases_gives_an_expression_each(tmp_path):
    write_csv(tmp_path / "own.csv", ["id", "image", "sentences"], [7, "a.jpg", ["the cat", "it"]])
    write_json(tmp_path / "own.json", {"7": {"image": "a.jpg", "sentences": ["the cat", "it"]}})
    for name in ("own.csv", "own.json"):
        assert [(e.id, e.phrase) for e in read(tmp_path / name)] == [("7-0", "the cat"), ("7-1", "it")]


def test_refs_are_read_in_any_format_of_a_table(tmp_path):
    images, box = [{"id": 1, "width": 64, "height": 48}], {"id": 5, "image_id": 1, "bbox": [1, 2, 3, 4]}
    write_json(tmp_path / "instances.json", {"images": images, "annotations": [box]})
    ref = {"ann_id": 5, "image_id": 1, "split": "val", "sentences": [{"sent": "a star"}]}
    refs = [ref | {"ref_id": number, "file_name": "1_0.jpg"} for number in range(2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(refs), tmp_path / "refs.parquet")
    for path in (tmp_path / "refs.parquet", write_jsonl(tmp_path / "refs.jsonl", refs)):
        assert [(e.image, e.phrase, e.box) for e in read(path)] == [(1, "a star", (1, 2, 4, 6))] * 2
        assert read_image_list(path) == {"1"}


def test_a_row_may_lack_its_box_but_not_its_split(tmp_path):
    header, row = ["image", "phrase", "x1", "y1", "x2", "y2", "split"], ["a.jpg", "the cat", *[""] * 4]
    assert read(write_csv(tmp_path / "own.csv", header, [*row, "test"]))[0].box is None
    with pytest.raises(InputError, match="line 2: has no split"):
        read(write_csv(tmp_path / "own.csv", header, [*row, ""]))


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "refs.p").write_bytes(pickle.dumps([Trap()]))
    with pytest.raises(InputError, match="no code is run"):
        read(tmp_path / "refs.p")
    assert not (tmp_path / "ran").exists()


def test_bad_refs_are_named_before_training(shards, text_checkpoint, vil_finetune, tmp_path):
    def train(path, *flags):
        flags = training_flags("grounding", shards, text_checkpoint, "--data.refs", path, *flags)
        return vil_finetune("train", *flags, "--out", tmp_path / "run")

    def refs(**changes):
        ref = {"ann_id": 5, "image_id": 1, "split": "train", "sentences": [{"sent": "a star"}]}
        return write_json(tmp_path / "refs.json", [ref, ref | changes])

    def table(*row):
        return write_csv(tmp_path / "own.csv", ["image", "phrase", "box"], [1, "a", "1 2 3 4"], row)

    train(refs()).refused("instances.json: not found", "data.instances")
    images = [{"id": number, "width": 64, "height": 48} for number in (1, 99)]
    boxes = {5: (1, [1, 2, 3, 4]), 6: (1, [60, 2, 30, 4]), 7: (99, [1, 2, 3, 4])}
    annotations = [{"id": key, "image_id": image, "bbox": box} for key, (image, box) in boxes.items()]
    write_json(tmp_path / "instances.json", {"images": images, "annotations": annotations})
    train(refs(ann_id=8)).refused("refs.json: [1]: ann_id 8 is no box")
    train(refs(ann_id=7)).refused("refs.json: [1]: ann_id 7 is no box of image 1")
    train(refs(image_id=2)).refused("refs.json: [1]: image_id 2 is not among")
    train(refs(ann_id=7, image_id=99)).refused("refs.json: [1]", "image 99 is not in")
    train(refs(ann_id=6)).refused("refs.json: [1]", "outside its photograph of 64 x 48")
    train(refs(sentences=[{}])).refused("refs.json: [1]", "has no phrase")
    train(refs(), "--data.split", "testA").refused("its splits are train, not testA")
    train(table(1, "a", "400 300 600 400")).refused("own.csv: line 3", "outside", "x, y, width, height")
    train(table(1, "a", "0.5 0.5 0.2 0.7")).refused("own.csv: line 3", "is in shares")
    train(table(1, "a", "1 2 3")).refused("own.csv: line 3", "four numbers")
    rows = [["image", "phrase", "x", "y", "w", "h"], [1, "a", "1,200", 2, 3, 4]]
    train(write_csv(tmp_path / "own.csv", *rows)).refused("line 2: 1,200 may be thousands")
    train(table(1, "a", "1 2 0 4")).refused("own.csv: line 3", "is empty")
    train(write_csv(tmp_path / "own.csv", ["image", "phrase"], [1, "a"])).refused("line 2: has no box")
    assert not (tmp_path / "run").exists()


def test_targets_are_overlaps_and_a_low_ceiling_is_warned_of(shards, text_checkpoint, vil_finetune, tmp_path):
    left, top, right, bottom = shards.regions(2).boxes[0] / 2
    bboxes = [[left, top, 0.75 * (right - left), bottom - top], [0, 0, 0.1, 0.1]]
    annotations = [{"id": n, "image_id": 2, "bbox": list(map(float, box))} for n, box in enumerate(bboxes)]
    images = [{"id": 2, "width": 320, "height": 240}]  # half the size of the sharded photograph
    write_json(tmp_path / "instances.json", {"images": images, "annotations": annotations})
    refs = [{"ann_id": n, "image_id": 2, "split": "train", "sentences": [{"raw": "a star"}]} for n in (0, 1)]
    flags = [shards, text_checkpoint, "--data.refs", write_json(tmp_path / "refs.json", refs)]
    flags += ["--out", tmp_path / "run"]

    batch = task_of("grounding", *flags).batches[np.arange(2)]
    targets = batch.targets[batch.numbers.argsort()]
    assert targets[0, 0] == pytest.approx(0.75, abs=1e-4) and not targets[1].any()
    flags += ["--data.validation_refs", tmp_path / "refs.json"]
    err = vil_finetune("train", *training_flags("grounding", *flags), "--dry-run").err
    assert "2 of the 2 validation phrases repeat a training phrase" in err
    assert "warning: the ceiling is low: only 50.0%" in err


def test_excluded_and_validation_images_are_not_trained_on(shards, text_checkpoint, tmp_path):
    (tmp_path / "list.txt").write_text("0\n1\n")
    flags = ["--data.refs", write_csv(tmp_path / "own.csv", *phrase_rows(shards)), "--out", tmp_path / "run"]
    task = task_of("grounding", shards, text_checkpoint, *flags, "--data.exclude", tmp_path / "list.txt")
    assert set(task.batches.stream.images) == set(range(2, 15)) and task.validate
    assert not task_of(
        "grounding", shards, text_checkpoint, *flags, "--data.validation_split", "null"
    ).validate


def test_a_refs_file_excludes_its_evaluation_images(shards, tmp_path):
    refs = [
        {"ref_id": image, "image_id": image, "file_name": "7.jpg", "split": split, "sentences": []}
        for image, split in enumerate(["train", "val", "testA", "train", "test"])
    ]
    (tmp_path / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))
    assert excluded_images(shards, [tmp_path / "refs(unc).p"], TableOptions()).tolist() == [1, 2, 4]


@pytest.mark.parametrize("loss", ["sigmoid", "softmax"])
def test_absent_candidates_cost_nothing(loss):
    scores, targets = torch.tensor([[0.5, -1.0], [2.0, 0.0]]), torch.tensor([[0.6, 0.9], [0.0, 0.0]])
    expected = {
        "sigmoid": -(targets * scores.sigmoid().log() + (1 - targets) * (-scores).sigmoid().log()).sum(),
        "softmax": -(scores[0].log_softmax(0) * torch.tensor([0.4, 0.6])).sum(),
    }
    pad = torch.nn.functional.pad
    term = choice_term(pad(scores, (0, 1), value=ABSENT), pad(targets, (0, 1)), loss)
    assert_close(term[:2], (expected[loss], torch.tensor(1.0)))


def test_predict_and_evaluate_agree_with_one_phrase_at_a_time(shards, tokenizer, vil_finetune, tmp_path):
    (model := small_model(GroundingModel, tokenizer)).save_pretrained(tmp_path / "model")
    header, *rows = (row[:6] for row in phrase_rows(shards))
    rows[0][2:] = [0, 0, 2, 2]
    located = [model.locate(shards.regions(image), phrase) for image, phrase, *_ in rows]
    run = [tmp_path / "model", "--shards", shards, "--batch_size", 7, "--refs"]

    unlabelled = write_csv(tmp_path / "asked.csv", header[:2], *(row[:2] for row in rows))
    vil_finetune("predict", *run, unlabelled, "--out", unlabelled).refused("would replace an input")
    assert vil_finetune("predict", *run, unlabelled, "--out", tmp_path / "boxes.csv").status == 0
    _, *written = csv.reader((tmp_path / "boxes.csv").read_text().splitlines())
    expected = [[*box, probability] for box, probability in located]
    np.testing.assert_allclose(np.array([row[3:] for row in written], float), expected, atol=0.011)

    hits = overlaps([box for box, _ in located], [row[2:] for row in rows]) >= HIT
    scores = vil_finetune("evaluate", *run, write_csv(tmp_path / "own.csv", header, *rows), "--json").out
    assert json.loads(scores) == {
        "accuracy": pytest.approx(100 * hits.mean()),
        "ceiling": 97.5,
        "expressions": 40,
    }


def test_ask_prints_and_draws_the_box(tokenizer, vil_finetune, tmp_path):
    info = build_extractor("grid", {"image_size": 32}).info
    small_model(GroundingModel, tokenizer, info).save_pretrained(tmp_path / "model")
    Image.new("RGB", (200, 160), "red").save(photograph := tmp_path / "photo.png")
    ask = ["ask", tmp_path / "model", photograph, "the star", "--json"]

    left, top, right, bottom = json.loads(vil_finetune(*ask, "--picture", tmp_path / "out.png").out)["box"]
    assert (right - left, bottom - top) == (50, 40)
    assert Image.open(tmp_path / "out.png").getpixel((left, bottom - 2)) == (0, 255, 0)
    assert json.loads(vil_finetune(*ask, "--boxes", "10,20,30,40").out) == {
        "box": [10, 20, 30, 40],
        "probability": 1,
    }
    vil_finetune(*ask, "--boxes", "10,20,300,40").refused("outside")
    with pytest.raises(InputError, match="boxes must be a list"):
        GroundingModel.from_pretrained(tmp_path / "model").locate(photograph, "it", boxes=[1, 2, 3, 4])
    vil_finetune(*ask, "--picture", photograph).refused("would replace an input")
