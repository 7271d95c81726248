"""The VQA baselines, scaled down, on COCO-QA: trained on train, chosen on val, scored on test. Resumable."""

import argparse
from pathlib import Path

from benchmarks.vqa_runs import accuracy, metrics_of, trained
from pretrain.cli import main as vil_pretrain
from pretrain.commandline import print_result
from pretrain.engine.launcher import joined_ranks

# 5,783 questions make too few steps at the papers' batch of 512, and too few answers at their count of 9.
COMMON = "--data.min_answer_count 1 --train.batch_size 64 --train.log_every 1000 --model.word_width 128"
RECIPES = {
    "question-only": "--model.width 256 --train.epochs 15",
    "butd": "--model.width 256 --head_dropout 0.5 --train.epochs 20 --train.patience 20"
    " --optimizer.name adamax --optimizer.learning_rate 2e-3 --optimizer.beta2 0.999",
    "updn": "--model.width 256 --train.epochs 15",
    "mcan-small": "--model.layers 2 --model.width 128 --model.heads 4 --model.ffn 256"
    " --model.reduction_width 128 --model.fused_width 512 --head_dropout 0.5 --train.epochs 9"
    " --optimizer.learning_rate 7e-4 --optimizer.warmup_epochs 1 --optimizer.decay_epochs 6 8",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="docs/results.md says what it holds")
    parser.add_argument("out", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--split", choices=["val", "test"], default="test", help="choose settings on val")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    def files(split: str) -> list[Path]:
        return [options.sample / f"cocoqa_{split}_{kind}.json" for kind in ("questions", "annotations")]

    shards = options.out / "shards"
    extraction = ["shard", f"--images={options.sample / 'images'}", "--extractor=grid", f"--out={shards}"]
    if not (shards / "manifest.json").exists() and (status := vil_pretrain(extraction)):
        raise SystemExit(status)
    keys = ("questions", "annotations", "validation_questions", "validation_annotations")
    data = [f"--data.{key}={path}" for key, path in zip(keys, files("train") + files("val"), strict=True)]
    questions, annotations = files(options.split)
    results = {}
    with joined_ranks() as ranks:
        for recipe in options.recipes:
            settings = [*COMMON.split(), *RECIPES[recipe].split(), *data, "--data.shards", shards]
            model = trained(ranks, "--recipe", recipe, *settings, "--out", options.out / recipe)
            results[recipe] = {
                "best_val": max(step.get("validation_accuracy", 0) for step in metrics_of(model)),
                options.split: accuracy(model, shards, questions, [annotations]),
            }
    print_result(results, options.json)


if __name__ == "__main__":
    main()
