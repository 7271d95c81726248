"""Kill a run again and again with SIGKILL, and compare its curve with an unbroken run's.

One run changes its ranks and ZeRO stage between attempts. Another keeps its layout, and has dropout.
With --bucket, a run on 1, 2 and 4 nodes reads from moto's S3, is killed in downloads, and loses its caches.
"""

import os
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.support import servers
from benchmarks.support.fixtures import (
    make_shards,
    metrics_of,
    scene_captions,
    write_recipe,
    write_text_checkpoint,
)
from benchmarks.support.jobs import Job
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.engine.run.checkpoints import list_checkpoints, read_state
from pretrain.shards.storage.ledger import LEDGER_FILE

TOLERANCE = 1e-3

_ENDLESS = 10**6
_MOMENTS = ("saving", "training", "saving", "training", "starting")


class Layout(NamedTuple):
    ranks: int
    stage: int


Start = Callable[[Path, Layout, int], Job]


def _starter(folder: Path, dropout: float, flat: bool, *more: object) -> Start:
    flags = [
        "--recipe",
        folder / "recipe.yaml",
        "--model.dropout",
        dropout,
    ]
    flags += ["--train.batch_size", 16, "--train.micro_batch_size", 8, "--optimizer.learning_rate", 0.003]
    flags += ["--train.checkpoint_every", 3, "--train.log_every", 1, "--model.text_init", "none"]
    flags += more or ["--data.shards", folder / "shards"]
    flags += ["--train.flat_parameters=always", "--train.filler=always"] * flat
    return lambda run, layout, steps: Job(
        ["train", *flags, "--out", run, "--train.zero_stage", layout.stage, "--train.steps", steps],
        layout.ranks,
    )


def _drafts(run: Path) -> set[tuple[Path, int]]:
    try:
        return {(path, path.stat().st_ctime_ns) for path in run.glob("checkpoints/.step-*.draft")}
    except FileNotFoundError:  # published just now
        return set()


def _is_downloading(run: Path) -> bool:
    for path in run.parent.glob(f"caches/*/*/{LEDGER_FILE}"):
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as ledger:
            if ledger.execute("SELECT 1 FROM pieces WHERE fetcher IS NOT NULL").fetchone():
                return True
    return False


def _kill_reader(job: Job, run: Path, moment: str, _: random.Random) -> str:
    """Kill a run in a download, or some steps after deleting its caches. Returns what was in fact hit."""
    job.wait_until(lambda: job.err().count("samples/s") >= 4)
    shutil.rmtree(run.parent / "caches", ignore_errors=True)
    steps = job.err().count("samples/s")
    if moment == "saving":  # here, into the cache
        job.wait_until(lambda: _is_downloading(run), pause=0.002)
    else:
        job.wait_until(lambda: job.err().count("samples/s") >= steps + 6)
    for worker in [child for rank in job.ranks for child in psutil.Process(rank.pid).children()]:
        worker.kill()  # as with the node, or it would finish its downloads
    job.kill()
    return "inside_a_download" if _is_downloading(run) else "after_the_loss_of_the_caches"


def _kill(job: Job, run: Path, moment: str, rng: random.Random) -> str:
    """Returns the moment that was in fact hit, judged by what the attempt left behind."""
    earlier_drafts = _drafts(run)
    if moment == "starting":
        job.wait_until(lambda: "captions of" in job.err())
    else:
        steps = rng.randint(1, 8)
        job.wait_until(lambda: job.err().count("samples/s") >= steps)
    if moment == "saving":
        job.wait_until(lambda: _drafts(run), pause=0.0005)
    time.sleep(rng.uniform(0, 0.01 if moment == "saving" else 0.3))
    job.kill()
    if _drafts(run) - earlier_drafts:
        return "inside_a_save"
    return "between_saves" if "samples/s" in job.err() else "before_a_step"


def _trial(
    start: Start,
    folder: Path,
    layouts: list[Layout],
    plain: Layout,
    rng: random.Random,
    from_folder: Start | None = None,
) -> dict[str, Any]:
    """An attempt for each layout. All but the last are killed. `from_folder` is given for a bucket's run."""
    broken, unbroken, kills = folder / "broken", folder / "unbroken", Counter[str]()
    for attempt, layout in enumerate(layouts[:-1]):
        with start(broken, layout, _ENDLESS) as job:
            hit = (_kill_reader if from_folder else _kill)(
                job, broken, _MOMENTS[attempt % len(_MOMENTS)], rng
            )
        kills[hit] += 1
        print(f"attempt {attempt + 1}: {layout} killed {hit.replace('_', ' ')}", file=sys.stderr)
    steps = 10 + max((read_state(path).progress.step for path in list_checkpoints(broken)), default=0)
    start(broken, layouts[-1], steps).finish()
    (from_folder or start)(unbroken, plain, steps).finish()

    ours, theirs = metrics_of(broken), metrics_of(unbroken)
    models = [(run / "model/model.safetensors").read_bytes() for run in (broken, unbroken)]
    return {
        "kills": dict(kills),
        "layouts": len(set(layouts)),
        "steps": steps,
        "each_step_once": [record["step"] for record in ours] == list(range(1, steps + 1)),
        "largest_loss_difference": max(
            abs(a["loss"] - b["loss"]) for a, b in zip(ours, theirs, strict=False)
        ),
        "identical_model": models[0] == models[1],
    }


def measure(folder: Path, kills: int, most_ranks: int, seed: int, flat: bool = False) -> dict[str, Any]:
    rng = random.Random(seed)
    write_recipe(folder / "recipe.yaml", write_text_checkpoint(folder / "bert"))
    make_shards(folder / "shards", scene_captions(200))

    choices = [Layout(*layout) for layout in product(range(1, most_ranks + 1), range(4))]
    layouts = [rng.choice(choices)]
    while len(layouts) <= kills:
        layouts.append(rng.choice([layout for layout in choices if layout != layouts[-1]]))
    changing = _trial(_starter(folder, dropout=0, flat=flat), folder / "changing", layouts, Layout(1, 0), rng)
    kept = Layout(min(2, most_ranks), 2)
    fixed = _trial(
        _starter(folder, dropout=0.1, flat=flat), folder / "fixed", [kept] * (kills + 1), kept, rng
    )

    passed = changing["each_step_once"] and changing["largest_loss_difference"] <= TOLERANCE
    passed &= fixed["each_step_once"] and fixed["largest_loss_difference"] == 0 and fixed["identical_model"]
    return {"changing_layout": changing, "fixed_with_dropout": fixed, "passed": passed}


def measure_bucket(folder: Path, kills: int, most_ranks: int, seed: int) -> dict[str, Any]:
    """Each rank is a node, with a cache of its own that holds a part of the corpus."""
    write_recipe(folder / "recipe.yaml", write_text_checkpoint(folder / "bert"))
    shards = make_shards(folder / "served/shards", scene_captions(200), images_per_shard=50)
    order = ["--data.lanes=4", "--data.block_pairs=8", "--data.window_pairs=64"]
    limit = sum(shard.about.tar_bytes for shard in shards.sets[0]) / 2e9
    cache = [f"--data.cache={folder}/caches/$RANK", f"--data.cache_gb={limit}", "--train.workers=1"]
    local = _starter(folder, 0, False, f"--data.shards={shards}", *order)
    remote = _starter(folder, 0, False, f"--data.shards=s3://{servers.BUCKET}/shards", *order, *cache)
    layouts = list(islice(cycle(Layout(nodes, 1) for nodes in (1, 2, 4) if nodes <= most_ranks), kills + 1))
    os.environ.update(servers.AWS_ENVIRONMENT)
    with servers.s3_server(folder / "served", delay=0.2) as port:
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{port}"
        result = _trial(remote, folder, layouts, Layout(1, 0), random.Random(seed), from_folder=local)
    return result | {"passed": result["each_step_once"] and result["largest_loss_difference"] <= TOLERANCE}


def main() -> None:
    parser = Parser("python -m benchmarks.chaos", __doc__)
    parser.add_argument("--kills", type=positive_int, default=20, help="of each of the two runs")
    parser.add_argument("--most_ranks", type=positive_int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flat", action="store_true", help="with flat parameters and filler, as on a GPU")
    parser.add_argument("--bucket", action="store_true", help="from S3, through the nodes' caches")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), options.kills, options.most_ranks, options.seed
        result = measure_bucket(*arguments) if options.bucket else measure(*arguments, options.flat)
    print_result(result, options.json)
    sys.exit(0 if result["passed"] else 1)


if __name__ == "__main__":
    main()
