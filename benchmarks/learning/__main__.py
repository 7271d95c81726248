"""From the sample's images to the tables of docs/results.md. Run it again to resume."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

from benchmarks.learning import tasks, vectors
from benchmarks.learning.answering import MODELS, PRIOR, answer_prior, finetune
from benchmarks.learning.pretraining import SCENE_GRAPHS, TEXT_ONLY, VARIANTS, pretrain
from benchmarks.learning.runs import Figures
from benchmarks.learning.sample import (
    EXTRACTORS,
    QUESTION_SETS,
    Folders,
    check_present,
    check_sample,
    prepare,
    prepare_flickr,
)
from benchmarks.learning.tables import Runs, answering_table, pretraining_table, tasks_table, vectors_table
from pretrain.common.commandline import report
from pretrain.common.errors import InputError
from sgparse.workers import usable_cores

PARTS = ("pretraining", "vectors", *QUESTION_SETS, *tasks.SPECS, "foils")
_MODELS = (*dict.fromkeys([*VARIANTS, vectors.LINEAR_MAP, *vectors.RUNS, *MODELS]),)


def main() -> None:
    options = _options()
    paths = (path.resolve() for path in (options.sample, options.out, options.tasks))
    folders = Folders(*paths, options.extractor, options.paper)
    parts = [] if options.quick else options.parts
    seeds, steps = range(1 if options.quick else options.seeds), options.steps

    def chosen(models: Sequence[str]) -> list[str]:
        return [model for model in models if model in (SCENE_GRAPHS, *options.models)]

    # The rivals of scene graphs are pretrained only where a part compares with them.
    has_starts = bool(set(parts) - {"vectors"})
    variants = chosen(VARIANTS if "pretraining" in parts else VARIANTS[: 1 + has_starts])
    check_sample(folders)
    needed = {"grounding": folders.refs, "retrieval": folders.refs, "vcr": folders.choices("test")}
    check_present(
        (path for part, path in (needed | {"foils": folders.foils}).items() if part in parts), "--tasks"
    )
    prepare(folders, blind=TEXT_ONLY in variants)
    prepare_flickr(folders, boxes="grounding" in parts, captions="retrieval" in parts)

    pretrained = _run_all(partial(pretrain, folders, steps=steps, share=options.share), variants, seeds)
    searched = {} if options.paper else {SCENE_GRAPHS: pretrained[SCENE_GRAPHS]}
    if "vectors" in parts and not options.paper:
        searched |= {name: [vectors.linear_map(folders)] for name in chosen([vectors.LINEAR_MAP])}
        searched |= _run_all(partial(vectors.pretrain, folders, steps=steps), chosen(vectors.RUNS), seeds)
    answered = {
        name: {PRIOR: [answer_prior(folders, name)]}
        | _run_all(partial(finetune, folders, name, steps=steps), chosen(MODELS), seeds)
        for name in QUESTION_SETS
        if name in parts
    }
    others = {
        task: _run_all(partial(tasks.finetune, folders, task, steps=steps), chosen(tasks.STARTS), seeds)
        for task in tasks.SPECS
        if task in parts
    }
    if "foils" in parts:
        others["foils"] = _run_all(partial(tasks.score_foils, folders), chosen(VARIANTS[:2]), seeds)

    model = pretrained[SCENE_GRAPHS][0]["model"]
    if options.json:
        print(
            json.dumps({"model": model, "pretraining": pretrained, "vectors": searched, **answered, **others})
        )
    else:
        tables = [(vectors_table, searched), (pretraining_table, pretrained)]
        tables += [(answering_table, answered), (tasks_table, others)]
        shown = (table(runs) for table, runs in tables if runs)
        print(*shown, f"The pretrained model was exported to {model}", sep="\n\n")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    held = "docs/results.md says what it holds"
    parser.add_argument("--sample", type=Path, default="../shared/data/coco", help=held)
    parser.add_argument("--tasks", type=Path, default="../shared/data/tasks", help=held)
    parser.add_argument("--out", type=Path, default="runs/learning")
    parser.add_argument("--extractor", choices=EXTRACTORS, default="dino")
    parser.add_argument("--paper", action="store_true", help="pretrain without the contrastive objective")
    parser.add_argument("--quick", action="store_true", help="only the first model with scene graphs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="all by default")
    parser.add_argument(
        "--models",
        "--starts",
        nargs="+",
        choices=_MODELS,
        default=_MODELS,
        help="beside scene-graphs; all by default",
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
