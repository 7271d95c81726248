"""From photographs to the tables of docs/results.md. Run it again to resume."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

from benchmarks.learning.answering import MODELS, PRIOR, answer_prior, finetune
from benchmarks.learning.pretraining import SCENE_GRAPHS, VARIANTS, pretrain
from benchmarks.learning.runs import Figures
from benchmarks.learning.sample import QUESTION_SETS, Folders, prepare
from benchmarks.learning.tables import Runs, answering_table, pretraining_table
from pretrain.commandline import report
from pretrain.errors import InputError
from sgparse.workers import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "--sample", type=Path, default="../shared/data/coco", help="docs/results.md says what it holds"
    )
    parser.add_argument("--out", type=Path, default="runs/learning")
    parser.add_argument("--quick", action="store_true", help="only the first model with scene graphs")
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="N")
    parser.add_argument("--steps", type=int, help="cut every run to this, to try the benchmark out")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    folders = Folders(options.sample.resolve(), options.out.resolve())

    seeds = range(1 if options.quick else options.seeds)
    prepare(folders)
    variants = [SCENE_GRAPHS] if options.quick else VARIANTS
    pretrained = _run_all(partial(pretrain, folders, steps=options.steps), variants, seeds)
    answered = {
        name: {PRIOR: [answer_prior(folders, name)]}
        | _run_all(partial(finetune, folders, name, steps=options.steps), MODELS, seeds)
        for name in ([] if options.quick else QUESTION_SETS)
    }

    model = pretrained[SCENE_GRAPHS][0]["model"]
    if options.json:
        print(json.dumps({"model": model, "pretraining": pretrained, **answered}))
    else:
        tables = [pretraining_table(pretrained), *([answering_table(answered)] if answered else [])]
        print(*tables, f"The pretrained model was exported to {model}", sep="\n\n")


def _run_all(run: Callable[[str, int], Figures], models: Sequence[str], seeds: range) -> Runs:
    """A run to a core, which gets more done than one run on all of them."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        jobs = [(model, seed) for seed in seeds for model in models]
        figures = dict(zip(jobs, pool.map(lambda job: run(*job), jobs), strict=True))
    return {model: [figures[model, seed] for seed in seeds] for model in models}


if __name__ == "__main__":
    try:
        main()
    except (InputError, CalledProcessError, OSError) as error:
        report("benchmarks.learning", error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit("benchmarks.learning: interrupted; run it again to resume")
