"""Grounding, retrieval and VCR: each `-tiny` recipe from each start, its best epoch chosen on val."""

import json
import subprocess
from pathlib import Path

from benchmarks.learning.answering import SCRATCH
from benchmarks.learning.pretraining import ORDINARY, SCENE_GRAPHS
from benchmarks.learning.runs import Figures, train_and_measure
from benchmarks.learning.sample import Folders
from benchmarks.support.measuring import run_module
from finetune.grounding.spec import GROUNDING
from finetune.retrieval.spec import RETRIEVAL
from finetune.vcr.spec import VCR

SPECS = {spec.name: spec for spec in (GROUNDING, RETRIEVAL, VCR)}
STARTS = (SCRATCH, ORDINARY, SCENE_GRAPHS)
POOL = 200


def finetune(folders: Folders, task: str, start: str, seed: int, steps: int | None) -> Figures:
    flags = settings(folders, task, start, seed) + ([f"--train.steps={steps}"] if steps else [])

    def measure(model: Path) -> Figures:
        figures = _evaluate("finetune", model, *_test_flags(folders, task))
        if task == "vcr":
            figures["shuffled"] = _evaluate(
                "finetune", model, *_test_flags(folders, task), "--shuffle_images"
            )
        if task == "retrieval" and start != SCRATCH:
            pretrained = folders.pretraining(start, seed) / "model"
            figures["before"] = _evaluate("pretrain", pretrained, *_test_flags(folders, task))
        return {"test": figures}

    return train_and_measure("finetune", flags, folders.run(task, start, seed), measure)


def settings(folders: Folders, task: str, start: str, seed: int) -> list[str]:
    """They are the same wherever the model starts from."""
    flags = [
        f"--recipe={task}-tiny",
        f"--model.text_checkpoint={folders.words}",
        "--model.image_token=pooled",
    ]
    if start != SCRATCH:
        flags.append(f"--init={folders.pretraining(start, seed) / 'model'}")
    data = {
        "grounding": [f"--data.shards={folders.flickr('boxes')}", f"--data.refs={folders.refs}"],
        "retrieval": [
            f"--data.shards={folders.flickr('train')}",
            f"--data.validation_shards={folders.flickr('val')}",
        ],
        "vcr": [
            *("--data.shards", str(folders.shards("train")), str(folders.shards("val"))),
            f"--data.questions={folders.choices('train')}",
            f"--data.validation_questions={folders.choices('val')}",
        ],
    }
    return [*flags, *data[task], f"--train.seed={seed}"]


def score_foils(folders: Folders, variant: str, seed: int) -> Figures:
    """On val and test: the true captions of the training photographs were trained on."""
    shards = ["--shards", *(str(folders.shards(split)) for split in ("val", "test"))]
    model = folders.pretraining(variant, seed) / "model"
    return {"test": _evaluate("pretrain", model, *shards, f"--foils={folders.foils}")}


def _test_flags(folders: Folders, task: str) -> list[str]:
    return {
        "grounding": [f"--shards={folders.flickr('boxes')}", f"--refs={folders.refs}", "--split=test"],
        "retrieval": [f"--shards={folders.flickr('test')}", f"--retrieval_images={POOL}"],
        "vcr": [f"--shards={folders.shards('test')}", f"--questions={folders.choices('test')}"],
    }[task]


def _evaluate(package: str, model: Path, *flags: str) -> Figures:
    return json.loads(run_module(package, "evaluate", model, *flags, "--json", stderr=subprocess.DEVNULL)[0])
