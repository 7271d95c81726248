"""From photographs to the tables of docs/results.md. Run it again to resume."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

from benchmarks.learning import tasks
from benchmarks.learning.answering import MODELS, PRIOR, answer_prior, finetune
from benchmarks.learning.pretraining import SCENE_GRAPHS, VARIANTS, pretrain
from benchmarks.learning.runs import Figures
from benchmarks.learning.sample import (
    QUESTION_SETS,
    Folders,
    check_present,
    check_sample,
    prepare,
    prepare_flickr,
)
from benchmarks.learning.tables import Runs, answering_table, pretraining_table, tasks_table
from pretrain.common.commandline import report
from pretrain.common.errors import InputError
from sgparse.workers import usable_cores

PARTS = ("pretraining", "vqa", *tasks.SPECS, "foils")


def main() -> None:
    options = _options()
    folders = Folders(options.sample.resolve(), options.out.resolve(), options.tasks.resolve())
    parts = [] if options.quick else options.parts
    seeds, steps = range(1 if options.quick else options.seeds), options.steps
    check_sample(folders)
    needed = {"grounding": folders.refs, "retrieval": folders.refs, "vcr": folders.choices("test")}
    check_present(
        (path for part, path in (needed | {"foils": folders.foils}).items() if part in parts), "--tasks"
    )
    prepare(folders)
    prepare_flickr(folders, boxes="grounding" in parts, captions="retrieval" in parts)

    starts = [start for start in tasks.STARTS if start in (SCENE_GRAPHS, *options.starts)]
    seeing = [SCENE_GRAPHS] if options.quick else [start for start in starts if start in VARIANTS]
    variants = VARIANTS if "pretraining" in parts or "vqa" in parts else seeing
    pretrained = _run_all(partial(pretrain, folders, steps=steps, share=options.share), variants, seeds)
    answered = {
        name: {PRIOR: [answer_prior(folders, name)]}
        | _run_all(partial(finetune, folders, name, steps=steps), MODELS, seeds)
        for name in (QUESTION_SETS if "vqa" in parts else [])
    }
    others = {
        task: _run_all(partial(tasks.finetune, folders, task, steps=steps), starts, seeds)
        for task in tasks.SPECS
        if task in parts
    }
    if "foils" in parts:
        others["foils"] = _run_all(partial(tasks.score_foils, folders), seeing, seeds)

    model = pretrained[SCENE_GRAPHS][0]["model"]
    if options.json:
        print(json.dumps({"model": model, "pretraining": pretrained, **answered, **others}))
    else:
        tables = [(pretraining_table, pretrained), (answering_table, answered), (tasks_table, others)]
        shown = (table(runs) for table, runs in tables if runs)
        print(*shown, f"The pretrained model was exported to {model}", sep="\n\n")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    held = "docs/results.md says what it holds"
    parser.add_argument("--sample", type=Path, default="../shared/data/coco", help=held)
    parser.add_argument("--tasks", type=Path, default="../shared/data/tasks", help=held)
    parser.add_argument("--out", type=Path, default="runs/learning")
    parser.add_argument("--quick", action="store_true", help="only the first model with scene graphs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="all by default")
    parser.add_argument(
        "--starts", nargs="+", choices=tasks.STARTS, default=tasks.STARTS, help="of the parts after vqa"
    )
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="N")
    parser.add_argument("--share", type=float, default=1, help="of pretraining's schedule")
    parser.add_argument("--steps", type=int, help="cut every run to this, to try the benchmark out")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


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
