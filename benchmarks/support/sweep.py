"""Train on one GPU with the fast paths and without, and sum up how it went in a few lines for a report.

Each row is the ordinary `train` command, on random shards with COCO's caption lengths and 36 regions. Its log
is shown as it comes, and a run that fails costs only its own row.
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.support import corpus
from benchmarks.support.fixtures import metrics_of
from pretrain.engine.zero.fast_paths import MARGINS_LINE

_LOG_LINES, _IMAGES = 6, 2048
_QUOTED = ("fast paths:", MARGINS_LINE, "a pass takes", "warning:", "vil-pretrain:")


def versions() -> list[str]:
    found = [f"Python {sys.version.split()[0]}"]
    for package in ("scenevil", "torch", "triton", "deepspeed"):
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    gpus = "no nvidia-smi"
    with suppress(OSError, subprocess.CalledProcessError, ValueError):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        first, *others = subprocess.check_output(query, text=True).splitlines()
        gpus = f"{1 + len(others)} x {first}"
    return [", ".join(found), f"GPUs: {gpus}"]


def outcome_of_tests(report: Path) -> list[str]:
    """Sum up pytest's JUnit report."""
    if not report.exists():
        return ["tests: did not finish"]
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case for case in cases if {"failure", "error"} & {child.tag for child in case}]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    names = [f"  {case.get('classname')}::{case.get('name')}" for case in failed[:5]]
    return [f"tests: {passed} passed, {len(failed)} failed, {skipped} skipped", *names]


def train(title: str, flags: Sequence[str]) -> list[str]:
    """Run `vil-pretrain train`, and return its row of figures with the lines of its log that matter."""
    quoted = []
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "pretrain", "train", *flags, f"--out={run}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
            for line in job.stderr or ():
                sys.stderr.write(line)
                quoted += [f"  {line.strip()}"] * line.startswith(_QUOTED)
        if job.returncode:
            return [f"{title}: failed with status {job.returncode}", *quoted]
        _, *warm = (record for record in metrics_of(Path(run)) if "mfu" in record)
    rate, mfu, memory, wait = (
        statistics.median(record[key] for record in warm)
        for key in ("samples_per_second", "mfu", "peak_memory_gib", "data_wait")
    )
    return [f"{title}: {rate:,.0f} pairs/s, MFU {mfu:.1%}, {memory:.1f} GiB, data wait {wait:.0%}", *quoted]


def sweep(recipe: str, sizes: Sequence[int], flags: Sequence[str], log_every: int) -> list[str]:
    """Train at each batch size, as shipped and plainly. Each row is shown as soon as it is known."""
    summary = []
    with tempfile.TemporaryDirectory() as folder:
        shards = corpus.random_shards(Path(folder, "shards"), min(_IMAGES, 32 * max(sizes)), 36, 36)
        common = corpus.training_flags(recipe, shards, Path(folder, "text"))
        common += [f"--train.log_every={log_every}", f"--train.steps={_LOG_LINES * log_every}", *flags]
        for name, paths in {"as shipped": [], "plain": corpus.PLAIN_FLAGS}.items():
            for pairs in sizes:
                batch = [f"--train.batch_size={pairs}", f"--train.micro_batch_size={pairs}"]
                lines = train(f"{Path(recipe).stem} {name}, {pairs} pairs", [*common, *batch, *paths])
                print(lines[0], file=sys.stderr, flush=True)
                summary += lines
    return summary
