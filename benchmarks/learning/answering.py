"""Question answering: each model is trained on train, its best epoch chosen on val, and scored on test."""

import subprocess
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.learning.pretraining import ORDINARY, SCENE_GRAPHS
from benchmarks.learning.runs import Figures, train_and_measure
from benchmarks.learning.sample import SPLITS, Folders
from benchmarks.support.measuring import run_module
from benchmarks.support.vqa_runs import metrics_of
from finetune.vqa.joining import annotations_of, read_annotated_questions, read_annotated_results
from finetune.vqa.metric import commonest_answer, score

PRIOR, SCRATCH = "answer-prior", "from-scratch"

# The sample makes too few steps at the papers' batch of 512, and too few answers at their count of 9.
_COMMON = "--train.batch_size=64 --train.log_every=1000 --train.precision=fp32"
_MIN_ANSWER_COUNT = {"cocoqa": 1, "vqa": 3}
_BASELINES = {
    "question-only": "--recipe=question-only --model.word_width=128 --model.width=256",
    "butd": "--recipe=butd --model.word_width=128 --model.width=256 --head_dropout=0.5 --train.patience=20"
    " --optimizer.name=adamax --optimizer.learning_rate=2e-3 --optimizer.beta2=0.999",
    "mcan": "--recipe=mcan-small --model.word_width=128 --model.layers=2 --model.width=128 --model.heads=4"
    " --model.ffn=256 --model.reduction_width=128 --model.fused_width=512 --head_dropout=0.5"
    " --optimizer.learning_rate=7e-4 --optimizer.warmup_epochs=1",
}
_ERNIE_VIL = "--recipe=ernie-vil-tiny --model.image_token=pooled --optimizer.epsilon=2e-5"
_ERNIE_VIL_RATES = {
    "cocoqa": "--optimizer.learning_rate=5e-4 --model.dropout=0.1 --head_dropout=0.5",
    "vqa": "--optimizer.learning_rate=7e-4 --model.dropout=0 --head_dropout=0.3",
}
_EPOCHS = {
    "cocoqa": {"question-only": 15, "butd": 20, "mcan": 9, "ernie-vil": 12},
    "vqa": {"question-only": 6, "butd": 8, "mcan": 6, "ernie-vil": 8},
}
MODELS = (*_BASELINES, SCRATCH, ORDINARY, SCENE_GRAPHS)


def finetune(folders: Folders, questions: str, model: str, seed: int, steps: int | None) -> Figures:
    flags = [
        *settings(questions, model),
        *_start(folders, model, seed),
        *("--data.shards", *(str(folders.shards(split)) for split in SPLITS[:2])),
        f"--data.questions={folders.questions(questions, 'train')}",
        f"--data.annotations={folders.annotations(questions, 'train')}",
        f"--data.validation_questions={folders.questions(questions, 'val')}",
        f"--data.validation_annotations={folders.annotations(questions, 'val')}",
        f"--train.seed={seed}",
        *([f"--train.steps={steps}"] if steps else []),
    ]

    def measure(trained: Path) -> Figures:
        figures = {
            "val": max(step.get("validation_accuracy", 0) for step in metrics_of(trained)),
            "test": _test_accuracy(folders, questions, trained),
        }
        if model == SCENE_GRAPHS:
            figures["test_shuffled"] = _test_accuracy(folders, questions, trained, "--shuffle_images")
        return figures

    return train_and_measure("finetune", flags, folders.run(questions, model, seed), measure)


def settings(questions: str, model: str) -> list[str]:
    """ERNIE-ViL has the same ones wherever it starts from."""
    epochs = _EPOCHS[questions][model if model in _BASELINES else "ernie-vil"]
    decay = [] if model in ("question-only", "butd") else [f"--optimizer.decay_epochs={0.75 * epochs}"]
    return [
        *_BASELINES.get(model, f"{_ERNIE_VIL} {_ERNIE_VIL_RATES[questions]}").split(),
        *_COMMON.split(),
        f"--data.min_answer_count={_MIN_ANSWER_COUNT[questions]}",
        f"--train.epochs={epochs}",
        *decay,
    ]


def _start(folders: Folders, model: str, seed: int) -> list[str]:
    if model in _BASELINES:
        return []
    flags = [f"--model.text_checkpoint={folders.words}"]
    return flags if model == SCRATCH else [*flags, f"--init={folders.pretraining(model, seed) / 'model'}"]


def _test_accuracy(folders: Folders, questions: str, model: Path, *control: str) -> float:
    answers = model.with_name(f"test{''.join(control)}.json")
    flags = [f"--shards={folders.shards('test')}", f"--questions={folders.questions(questions, 'test')}"]
    run_module("finetune", "predict", model, *flags, *control, f"--out={answers}", stderr=subprocess.DEVNULL)
    return score(*read_annotated_results(answers, folders.annotations(questions, "test")))["overall"]


def answer_prior(folders: Folders, questions: str) -> Figures:
    """The commonest training answer of each question's annotated type."""
    annotations = {
        split: annotations_of(
            read_annotated_questions(
                folders.questions(questions, split), folders.annotations(questions, split)
            )
        )
        for split in SPLITS
    }
    counts = defaultdict(Counter)
    for annotation in annotations.pop("train"):
        counts[annotation.question_type][commonest_answer(annotation)] += 1
    favourites = {kind: answers.most_common(1)[0][0] for kind, answers in counts.items()}
    return {
        split: score([favourites.get(each.question_type, "") for each in asked], asked)["overall"]
        for split, asked in annotations.items()
    }
