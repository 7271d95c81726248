"""Each guide's commands as its page gives them, with flags added that make the models and the runs minute."""

import json
import pickle
import re
import shlex

import pytest

from benchmarks.importing import pack
from benchmarks.support.jobs import Job
from pretrain.common.tensors import load_tensors
from pretrain.regions.bottom_up import checkpoints
from tests.finetune.small import vcr_record
from tests.finetune.vqa.small import model_flags
from tests.pretrain.importing.small import write_small_release
from tests.pretrain.regions.bottom_up import small
from tests.pretrain.regions.bottom_up.port_layout import port_shapes, random_weights, write_pickle
from tests.pretrain.sharding.inputs import FEATURES, GRID, jpeg, row, write_files, write_tar
from tests.support import MICRO_MODEL, ROOT, metrics_of, write_text_checkpoint

pytestmark = pytest.mark.slow

COLOURS = ["red", "green", "blue", "yellow", "purple"]
LAUNCHED = {
    "deepspeed launch/pretrain.sh": "vil-pretrain train",
    "deepspeed launch/finetune.sh": "vil-finetune train",
}


def blocks_of(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / guide).read_text(), re.DOTALL)


def commands_of(guide):
    replacements = dict(LAUNCHED)
    for line in "".join(blocks_of(guide, "bash")).replace("\\\n", " ").splitlines():
        if variable := re.fullmatch(r'(\w+)="(.*)"', line):
            replacements[f"${variable[1]}"] = variable[2]
            continue
        for old, new in replacements.items():
            line = line.replace(old, new)
        yield shlex.split(line)


@pytest.fixture
def follow(vil_pretrain, vil_finetune, tmp_path, monkeypatch):
    """Returns what the last command printed. Training joins a process group, so it gets its own process."""
    monkeypatch.chdir(tmp_path)

    def follow(guide, further_flags):
        for program, *arguments in commands_of(guide):
            arguments += further_flags.get(f"{program} {arguments[0]}", [])
            if arguments[0] == "train":
                Job(arguments, package=program.removeprefix("vil-")).finish()
            else:
                done = {"vil-pretrain": vil_pretrain, "vil-finetune": vil_finetune}[program](*arguments)
                assert done.status == 0, (arguments, done.err)
        return done.out

    return follow


def test_from_two_tables_to_an_answer(follow, text_checkpoint, tmp_path):
    captions, questions = blocks_of("guide-own-data.md", "csv")
    for colour in COLOURS:
        split = "val" if colour == "red" else "train"
        captions += f"{colour}.jpg,a {colour} square,{split}\n"
        questions += f"{colour}.jpg,What colour is the square?,{colour},{split}\n"
    photographs = {f"photos/{colour}.jpg": jpeg(colour=colour) for colour in COLOURS}
    others = {"photos/cat.jpg": jpeg(colour="black"), "photos/dog.jpg": jpeg(colour="brown")}
    tables = {"captions.csv": captions, "questions.csv": questions}
    write_files(tmp_path, {**photographs, **others, **tables, "new.jpg": jpeg()})

    quick = ["--train.epochs", 2, "--train.batch_size", 3, "--train.precision", "fp32"]
    model = model_flags({**MICRO_MODEL, "text_checkpoint": text_checkpoint})
    further = {"vil-pretrain train": quick + model, "vil-finetune train": quick}
    answers = follow("guide-own-data.md", {"vil-pretrain shard": [*GRID, "--workers", 1], **further})

    assert {line.split()[1] for line in answers.splitlines()} <= {*COLOURS, "black", "running"}
    assert len(answers.splitlines()) == 5 and (tmp_path / "seen.png").exists()
    assert [step["step"] for step in metrics_of(tmp_path / "run") if "validation_loss" in step] == [2, 4]
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 2


def files_of_the_other_tasks():
    """RefCOCO+ on the COCO images 4 to 7, Flickr30K, and VCR."""
    files, box = {}, [5, 5, 30, 20]
    images, refs = [], []
    for image, split in enumerate(["train", "val", "testA", "testB"], 4):
        name = f"COCO_train2014_{image:012d}.jpg"
        files[f"coco/trainval/train2014/{name}"] = jpeg(colour=(60 * (image - 4), 0, 0))
        images.append({"id": image, "file_name": name, "width": 50, "height": 40})
        sentences = [{"sent": "red star"}, {"sent": "left star"}]
        refs.append({"ann_id": image, "image_id": image, "split": split, "sentences": sentences})
    boxes = [{"id": each["id"], "image_id": each["id"], "bbox": box} for each in images]
    files["refcoco+/refs(unc).p"] = pickle.dumps(refs, protocol=2)
    files["refcoco+/instances.json"] = {"images": images, "annotations": boxes}
    files["refcoco+/res101_coco_minus_refer_notime_dets.json"] = [
        {"image_id": each["id"], "box": found} for each in images for found in ([6, 5, 30, 20], [0, 0, 9, 9])
    ]
    karpathy = []
    for number, split in enumerate(["train", "val", "test"]):
        for colour in COLOURS[:2]:
            name, sentences = f"{split}-{colour}.jpg", [{"raw": f"a {colour} star on a square"}]
            files[f"flickr30k/images/{name}"] = jpeg(colour=(100 * number, 50 * len(colour), 0))  # no copies
            karpathy.append({"filename": name, "split": split, "sentences": sentences})
        still = f"film/{split}@0"
        files[f"vcr1/vcr1images/{still}.jpg"] = jpeg(colour=COLOURS[number])
        files[f"vcr1/vcr1images/{still}.json"] = {"width": 50, "height": 40, "boxes": [[*box, 0.9]] * 3}
        records = [vcr_record(each, img_fn=f"{still}.jpg") for each in range(2)]
        files[f"vcr1/{split}.jsonl"] = "\n".join(map(json.dumps, records))
    return files | {"flickr30k/dataset_flickr30k.json": {"dataset": "flickr30k", "images": karpathy}}


def test_from_the_paper_s_data_to_each_of_its_results(follow, tmp_path, monkeypatch):
    config = small.config(caffe_strides=True)
    for name, value in {"CONFIG": config, "CLASS_COUNT": 5, "ATTRIBUTE_COUNT": 3}.items():
        monkeypatch.setattr(checkpoints, name, value)
    files = {"detector/objects_vocab.txt": "\n".join("abcde"), "detector/attributes_vocab.txt": "f\ng\nh"}
    for image, split in enumerate(["train2014", "val2014", "test2015"], 1):
        folder = "" if split == "test2015" else "trainval/"
        files[f"coco/{folder}{split}/COCO_{split}_{image:012d}.jpg"] = jpeg(colour=COLOURS[image])
        files[f"features/{folder or split}/{split}.tsv"] = row(image) + "\n"
        ids = [{"question_id": 10 * image + number, "image_id": image} for number in range(9)]
        files[f"vqa-v2/v2_OpenEnded_mscoco_{split}_questions.json"] = {
            "questions": [{**each, "question": "What colour?"} for each in ids]
        }
        files[f"vqa-v2/v2_mscoco_{split}_annotations.json"] = {
            "annotations": [{**each, "answers": [{"answer": COLOURS[image - 1]}] * 10} for each in ids]
        }
    further = [
        {"qa_id": number, "image_id": 7, "question": "Which?", "answer": "Red."} for number in range(4)
    ]
    files["vg/question_answers.json"] = [{"qas": further}]
    files["vg/image_data.json"] = [{"image_id": 7, "coco_id": 2}]
    write_files(tmp_path, files | files_of_the_other_tasks())
    weights = random_weights(port_shapes(config.blocks, config.width, config.proposer_width, 5, 3))
    write_pickle(tmp_path / "detector/faster_rcnn_from_caffe_attr.pkl", weights)
    for corpus in ("cc3m", "sbu"):
        (tmp_path / corpus).mkdir()
        samples = {
            "0.jpg": jpeg(),
            "0.txt": "a red star. " * 8,  # so many that some are masked
            "1.jpg": jpeg(colour="blue"),
            "1.txt": "a blue star. " * 8,
        }
        write_tar(tmp_path / corpus / "00000.tar", samples)
    release = write_small_release(tmp_path / "model-ernie-vil-base-en", FEATURES.shape[1])
    pack(release, tmp_path / "model-ernie-vil-base-en.1.tar.gz")
    # Folders of these names take the place of the hub's models.
    write_text_checkpoint(tmp_path / "google-bert/bert-base-uncased")
    write_text_checkpoint(tmp_path / "nghuyong/ernie-2.0-base-en", "Ernie", type_vocab_size=4)

    quick = ["--train.batch_size", 2, "--train.epochs", 1, "--train.precision", "fp32"]
    sizes = MICRO_MODEL | {"positions": 80}  # VCR's length
    training = {"vil-pretrain train": quick + model_flags(sizes), "vil-finetune train": quick}
    follow("guide-paper-vqa.md", {"vil-pretrain shard": ["--workers", 1], **training})

    assert len(metrics_of(tmp_path / "vqa")) == (9 + 9 + 4) / 2
    for file in ("results.json", "released/results.json"):
        results = json.loads((tmp_path / file).read_text())
        assert [each["question_id"] for each in results] == list(range(30, 39))
        assert {each["answer"] for each in results} <= set(COLOURS[:2])
    started, tuned = (
        load_tensors(tmp_path / f"{name}/model.safetensors")
        for name in ("ernie-vil-base", "released/vqa/model")
    )
    assert 0 < max((tuned[name] - weight).abs().max() for name, weight in started.items()) < 0.01
    assert metrics_of(tmp_path / "grounding")[-1]["validation_ceiling"] == 100
    assert "validation_ranking_accuracy" in metrics_of(tmp_path / "retrieval")[-1]
    assert [row.count(",") + 1 for row in (tmp_path / "leaderboard.csv").read_text().splitlines()] == [21] * 3
    with_graphs, without = (metrics_of(tmp_path / run)[-1] for run in ("bert", "bert-no-graphs"))
    assert "object_loss" in with_graphs.keys() - without.keys()
