"""LMH and AttReg on generated scenes whose answer priors differ between train and test. Resumable."""

import argparse
from collections import defaultdict
from pathlib import Path

from benchmarks.support.shifted_scenes import write_shifted_scenes
from benchmarks.support.vqa_runs import accuracy, metrics_of, trained
from pretrain.common.commandline import print_result
from pretrain.engine.ranks import Ranks
from pretrain.engine.zero.setup import joined_ranks

COMMON = "--model.width 64 --model.word_width 32 --train.batch_size 128 --train.log_every 1000"
EPOCHS, FURTHER_EPOCHS = 15, 25
COUNTED = "epoch_ignored_key_objects"


def _models(ranks: Ranks, scenes: Path, out: Path, seed: int) -> dict[str, Path]:
    def run(name: str, recipe: str, *flags: object) -> Path:
        data = ["--data.shards", scenes / "shards", "--data.questions", scenes / "train.csv"]
        return trained(
            ranks,
            "--recipe",
            recipe,
            *COMMON.split(),
            *data,
            *flags,
            f"--train.seed={seed}",
            "--out",
            out / name,
        )

    models = {}
    for base in ("updn", "lmh"):
        models[base] = run(base, base, "--train.epochs", EPOCHS)
        further = [
            "--init",
            models[base],
            "--data.glove",
            scenes / "vectors.txt",
            "--train.epochs",
            FURTHER_EPOCHS,
        ]
        further += ["--optimizer.learning_rate", 2e-3]  # an epoch here has 28 steps, and VQA-CP's 856
        # The control takes the same further steps, and counts ignored key objects without a loss on them.
        models[f"{base}-control"] = run(f"{base}-control", f"{base}-attreg", *further, "--attreg.weight", 0)
        models[f"{base}-attreg"] = run(f"{base}-attreg", f"{base}-attreg", *further)
    return models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=["val", "test"], default="test", help="choose settings on val")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    scenes = options.out / "scenes"
    if not (scenes / "shards/manifest.json").exists():
        write_shifted_scenes(scenes)
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with joined_ranks() as ranks:
        for seed in range(options.seeds):
            for name, model in _models(ranks, scenes, options.out / f"seed-{seed}", seed).items():
                results[name]["accuracy"].append(
                    accuracy(model, scenes / "shards", scenes / f"{options.split}.csv")
                )
                if counts := [step[COUNTED] for step in metrics_of(model) if COUNTED in step]:
                    results[name]["ignored_in_last_epoch"].append(counts[-1])
    print_result(results, options.json)


if __name__ == "__main__":
    main()
