import csv
import gzip
import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from benchmarks.support.shard_sets import Sample, write_shards
from finetune import GroundingModel
from finetune.data import in_split
from finetune.grounding.data import HIT, overlaps
from finetune.grounding.files import read_expressions
from finetune.model import ABSENT
from finetune.training import choice_term
from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import corners_of
from pretrain.corpora.lists import read_image_list
from pretrain.corpora.records import Record
from pretrain.corpora.rows import TableOptions
from pretrain.regions.catalog import build_extractor
from pretrain.shards.exclusion import excluded_images
from tests.finetune.small import phrase_rows, small_model, task_of, training_flags, write_csv, write_jsonl
from tests.support import extractor_info, random_regions, shared, write_json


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
    assert [(e.image, e.text, e.box) for e in pickled] == [(e.image, e.text, e.box) for e in plain]
    first = pickled[0]
    assert (first.image, first.text) == ("COCO_train2014_000000000716.jpg", "man reaching")
    assert (first.box, first.image_size) == (pytest.approx((407.6, 133.24, 634.27, 323.57)), (640, 480))
    assert (
        sum(len(in_split(pickled, split, "")) for split in ("val", "testA", "testB")) == len(pickled) == 713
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
    assert (only.image, only.text, only.box) == ("a.jpg", "the cat", (10, 20, 40, 60.5))


def test_a_list_of_phrases_gives_an_expression_each(tmp_path):
    write_csv(tmp_path / "own.csv", ["id", "image", "sentences"], [7, "a.jpg", ["the cat", "it"]])
    write_json(tmp_path / "own.json", {"7": {"image": "a.jpg", "sentences": ["the cat", "it"]}})
    for name in ("own.csv", "own.json"):
        assert [(e.id, e.text) for e in read(tmp_path / name)] == [("7-0", "the cat"), ("7-1", "it")]


def test_refs_are_read_in_any_format_of_a_table(tmp_path):
    images, box = [{"id": 1, "width": 64, "height": 48}], {"id": 5, "image_id": 1, "bbox": [1, 2, 3, 4]}
    write_json(tmp_path / "instances.json", {"images": images, "annotations": [box]})
    ref = {"ann_id": 5, "image_id": 1, "split": "val", "sentences": [{"sent": "a star"}]}
    refs = [ref | {"ref_id": number, "file_name": "1_0.jpg"} for number in range(2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(refs), tmp_path / "refs.parquet")
    for path in (tmp_path / "refs.parquet", write_jsonl(tmp_path / "refs.jsonl", refs)):
        assert [(e.image, e.text, e.box) for e in read(path)] == [(1, "a star", (1, 2, 4, 6))] * 2
        assert read_image_list(path) == {"1"}


def test_mdetrs_files_and_grefcocos_single_targets_are_read(tmp_path):
    images = [
        {"id": n, "file_name": "a.jpg", "width": 64, "height": 48, "caption": f"star {n}"} for n in (0, 1)
    ]
    boxes = [{"id": 5 + n, "image_id": n, "bbox": [n, 2, 3, 4]} for n in (1, 0)]
    mdetr = write_json(tmp_path / "instances.json", {"images": images, "annotations": boxes})
    assert [(e.image, e.text, e.box) for e in read(mdetr)] == [
        ("a.jpg", "star 0", (0, 2, 3, 6)),
        ("a.jpg", "star 1", (1, 2, 4, 6)),
    ]

    def grefcoco(*ann_id):
        ref = {"ann_id": ann_id, "image_id": 0, "split": "val", "sentences": [{"sent": "a star"}]}
        return read(write_json(tmp_path / "grefs.json", [ref]))

    assert grefcoco(5)[0].box == (0, 2, 3, 6)
    for targets, cause in [((5, 6), "several targets"), ((-1,), "no target")]:
        with pytest.raises(InputError, match=f"{cause}, as in gRefCOCO"):
            grefcoco(*targets)


def test_a_ref_may_be_in_two_test_splits(tmp_path):
    rows = (["a.jpg", split, split] for split in ("train", "testA", "testB", "testAB", "testBC"))
    expressions = read(write_csv(tmp_path / "own.csv", ["image", "phrase", "split"], *rows))
    assert [e.text for e in in_split(expressions, "testA", "")] == ["testA", "testAB"]
    assert len(in_split(expressions, "test", "")) == 4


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
    train(refs(ann_id=6)).refused("refs.json: [1]", "outside its image of 64 x 48")
    train(refs(sentences=[{}])).refused("refs.json: [1]", "has no phrase")
    train(refs(), "--data.split", "testA").refused("its splits are train, not testa")
    train(table(1, "a", "400 300 600 400")).refused("own.csv: line 3", "outside", "x, y, width, height")
    train(table(1, "a", "0.5 0.5 0.2 0.7")).refused("own.csv: line 3", "is in shares")
    train(table(1, "a", "1 2 3")).refused("own.csv: line 3", "4 numbers")
    rows = [["image", "phrase", "x", "y", "w", "h"], [1, "a", "1,200", 2, 3, 4]]
    train(write_csv(tmp_path / "own.csv", *rows)).refused("line 2: 1,200 may be thousands")
    train(table(1, "a", "1 2 0 4")).refused("own.csv: line 3", "is empty")
    train(write_csv(tmp_path / "own.csv", ["image", "phrase"], [1, "a"])).refused("line 2: has no box")
    assert not (tmp_path / "run").exists()


def test_targets_are_overlaps_and_a_low_ceiling_is_refused(shards, text_checkpoint, vil_finetune, tmp_path):
    left, top, right, bottom = shards.regions(2).boxes[0] / 2
    bboxes = [[left, top, 0.75 * (right - left), bottom - top], [0, 0, 0.1, 0.1]]
    annotations = [{"id": n, "image_id": 2, "bbox": list(map(float, box))} for n, box in enumerate(bboxes)]
    images = [{"id": 2, "width": 320, "height": 240}]  # half the size of the sharded photograph
    write_json(tmp_path / "instances.json", {"images": images, "annotations": annotations})
    refs = [{"ann_id": n, "image_id": 2, "split": "train", "sentences": [{"raw": "a star"}]} for n in (0, 1)]
    flags = [shards, text_checkpoint, "--data.refs", write_json(tmp_path / "refs.json", refs)]
    flags += ["--out", tmp_path / "run"]

    vil_finetune("train", *training_flags("grounding", *flags)).refused("the ceiling is low: only 50.0%")
    batch = task_of("grounding", *flags, "--data.allow_unsuitable_regions", "true").batches[np.arange(2)]
    targets = batch.targets[batch.numbers.argsort()]
    assert targets[0, 0] == pytest.approx(0.75, abs=1e-4) and not targets[1].any()


@pytest.fixture
def halves(tokenizer, vil_finetune, tmp_path):
    """Run a command on upright images of 40 x 80, whose halves are the candidates. The upper is right."""

    def run(command, drawn, *flags, extractor=None, candidates=2):
        extractor, boxes = extractor or extractor_info(), np.float32([[0, 0, 40, 40], [0, 40, 40, 80]])
        regions = random_regions(np.random.default_rng(0), count=candidates)
        regions = replace(regions, image_size=np.int32([40, 80]), boxes=boxes[:candidates])
        samples = [
            Sample(Record(str(n)), replace(regions, orientation=np.int32([turn]) if turn > 1 else None), [])
            for n, (turn, _, _) in enumerate(drawn)
        ]
        shards = tmp_path / f"shards-{len(list(tmp_path.glob('shards-*')))}"
        write_shards(shards, samples, corpus="test", extractor=extractor, skipped={})
        images = [{"id": n, "width": size[0], "height": size[1]} for n, (_, size, _) in enumerate(drawn)]
        annotations = [{"id": n, "image_id": n, "bbox": bbox} for n, (_, _, bbox) in enumerate(drawn)]
        write_json(tmp_path / "instances.json", {"images": images, "annotations": annotations})
        refs = [
            {"ann_id": n, "image_id": n, "split": "train", "sentences": [{"raw": "a"}]}
            for n in range(len(drawn))
        ]
        refs = write_json(tmp_path / "refs.json", refs)
        if command == "train":
            return vil_finetune("train", *training_flags("grounding", shards, *flags, "--data.refs", refs))
        small_model(GroundingModel, tokenizer, extractor).save_pretrained(tmp_path / "model")
        return vil_finetune(command, tmp_path / "model", "--shards", shards, "--refs", refs, "--json", *flags)

    return run


UPRIGHT = (1, (40, 80), [0, 0, 40, 40])
TURNED = [(6, (80, 40), [0, 0, 40, 40]), (8, (160, 80), [80, 0, 80, 80]), (3, (40, 80), [0, 40, 40, 40])]


def test_boxes_follow_the_exif_turn_or_are_left_out(halves, tmp_path):
    assert json.loads(halves("evaluate", [UPRIGHT, *TURNED]).out)["accuracy"] in (
        0,
        100,
    )  # all alike, once turned
    assert json.loads(halves("evaluate", TURNED).out)["ceiling"] == 100
    # Nothing shows how a lone half turn was annotated, nor which way an image without a tag lay.
    figures = json.loads(halves("evaluate", [UPRIGHT, TURNED[2], (1, *TURNED[0][1:])]).out)
    assert (figures["expressions"], figures["expressions_left_out"]) == (1, 2)
    halves("evaluate", TURNED[2:]).refused("EXIF")
    halves("evaluate", [UPRIGHT, *TURNED[2:] * 4]).refused("4 such expressions among 5")


def test_the_table_of_predict_reads_back_as_its_boxes(halves, tmp_path):
    assert halves("predict", [UPRIGHT, *TURNED], "--out", tmp_path / "boxes.csv").status == 0
    figures = json.loads(halves("evaluate", [UPRIGHT, *TURNED], "--refs", tmp_path / "boxes.csv").out)
    assert (figures["accuracy"], figures["accuracy_chance"], figures["expressions"]) == (100, 50, 4)


def test_a_lone_candidate_gives_no_score(halves, text_checkpoint, tmp_path):
    halves("evaluate", [UPRIGHT], candidates=1).refused("nothing to choose among")
    halves("train", [UPRIGHT], text_checkpoint, "--out", tmp_path / "run", candidates=1).refused("nothing to")


def test_detrs_own_detections_are_refused_or_marked(halves, text_checkpoint, tmp_path):
    detr = replace(extractor_info(), name="detr")
    halves("train", [UPRIGHT], text_checkpoint, "--out", tmp_path / "run", extractor=detr).refused("DETR")
    halves("evaluate", [UPRIGHT], extractor=detr).refused("DETR", "--allow_unsuitable_regions")
    accepted = halves("evaluate", [UPRIGHT], "--allow_unsuitable_regions", extractor=detr)
    assert json.loads(accepted.out)["detector_saw_the_boxes"] is True
    assert "detector" not in halves("evaluate", [UPRIGHT], extractor=replace(detr, given_boxes=True)).out


def test_excluded_and_validation_images_are_not_trained_on(shards, text_checkpoint, tmp_path):
    (tmp_path / "list.txt").write_text("0\n1\n")
    flags = ["--data.refs", write_csv(tmp_path / "own.csv", *phrase_rows(shards)), "--out", tmp_path / "run"]
    task = task_of("grounding", shards, text_checkpoint, *flags, "--data.exclude", tmp_path / "list.txt")
    assert set(task.batches.images) == set(range(2, 15)) and task.validate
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
    rows = [row for row in rows if len(shards.regions(row[0]).boxes) > 1]
    rows[0][2:] = [0, 0, 2, 2]
    located = [model.locate(shards.regions(image), phrase) for image, phrase, *_ in rows]
    run = [tmp_path / "model", "--shards", shards, "--batch_size", 7, "--refs"]

    unlabelled = write_csv(tmp_path / "asked.csv", header[:2], *(row[:2] for row in rows))
    vil_finetune("predict", *run, unlabelled, "--out", unlabelled).refused("would replace an input")
    assert vil_finetune("predict", *run, unlabelled, "--out", tmp_path / "boxes.csv").status == 0
    _, *written = csv.reader((tmp_path / "boxes.csv").read_text().splitlines())
    expected = [[*box, probability] for box, probability in located]
    np.testing.assert_allclose(np.array([row[3:8] for row in written], float), expected, atol=0.011)

    hits = overlaps([box for box, _ in located], [row[2:] for row in rows]) >= HIT
    scores = vil_finetune("evaluate", *run, write_csv(tmp_path / "own.csv", header, *rows), "--json").out
    accuracy, ceiling, count = map(json.loads(scores).get, ("accuracy", "ceiling", "expressions"))
    assert (accuracy, ceiling, count) == pytest.approx(
        (100 * hits.mean(), 100 - 100 / len(rows), len(rows)), abs=0.01
    )


def test_ask_prints_and_draws_the_box(tokenizer, vil_finetune, tmp_path):
    info = build_extractor("grid", {"image_size": 32}).info
    small_model(GroundingModel, tokenizer, info).save_pretrained(tmp_path / "model")
    Image.new("RGB", (200, 160), "red").save(photograph := tmp_path / "photo.png")
    ask = ["ask", tmp_path / "model", photograph, "the star", "--json"]

    left, top, right, bottom = json.loads(vil_finetune(*ask, "--picture", tmp_path / "out.png").out)["box"]
    assert (right - left, bottom - top) == (50, 40)
    assert Image.open(tmp_path / "out.png").getpixel((left, bottom - 2)) == (0, 255, 0)
    found = json.loads(vil_finetune(*ask, "--boxes", "10,20,30,40", "50,20,70,40").out)
    assert found["box"] in ([10, 20, 30, 40], [50, 20, 70, 40]) and 0.5 <= found["probability"] < 1
    vil_finetune(*ask, "--boxes", "10,20,30,40").refused("nothing to choose among")
    vil_finetune(*ask, "--boxes", "10,20,300,40").refused("outside")
    with pytest.raises(InputError, match="boxes must be a list"):
        GroundingModel.from_pretrained(tmp_path / "model").locate(photograph, "it", boxes=[1, 2, 3, 4])
    vil_finetune(*ask, "--picture", photograph).refused("would replace an input")
