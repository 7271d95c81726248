"""The runs' figures as Markdown tables, and what may be concluded from them."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import sqrt

from benchmarks.learning.answering import SCRATCH
from benchmarks.learning.pretraining import ORDINARY, SCENE_GRAPHS, TEXT_ONLY
from benchmarks.learning.runs import Figures
from benchmarks.learning.tasks import STARTS

Runs = dict[str, list[Figures]]  # for each model, its seeds in order
Figure = Callable[[Figures], float]

_STUDENT_95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}  # by seeds


def _tested(*keys: str, scale: float = 100) -> Figure:
    def percent(run: Figures) -> float:
        value = run["test"]
        for key in keys:
            value = value[key]
        return scale * value

    return percent


_CLOZE = {
    "Objects": _tested("cloze_object", "top1"),
    "Attributes": _tested("cloze_attribute", "top1"),
    "Relationships": _tested("cloze_relationship", "top1"),
    "All nodes": _tested("cloze_overall", "top1"),
    "All nodes, top 5": _tested("cloze_overall", "top5"),
}
_SEEING = {
    "All nodes, shuffled image": _tested("cloze_overall", "top1_shuffled"),
    "Matching": _tested("matching_accuracy"),
    "Image retrieval R@1": _tested("image_retrieval", "r1"),
    "Text retrieval R@1": _tested("text_retrieval", "r1"),
}
_SUGARCREPE = "sugarcrepe", "overall"
_TASKS = {
    "grounding": {"Grounding": _tested("accuracy", scale=1)},
    "retrieval": {
        "Image retrieval R@1": _tested("image_retrieval", "r1"),
        "… before fine-tuning": _tested("before", "image_retrieval", "r1"),
        "… by the encoder alone": _tested("encoder_image_retrieval", "r1"),
        "Text retrieval R@1": _tested("text_retrieval", "r1"),
    },
    "vcr": {
        "Q→A": _tested("q_a", scale=1),
        "… with shuffled images": _tested("shuffled", "q_a", scale=1),
        "QA→R": _tested("qa_r", scale=1),
        "Q→AR": _tested("q_ar", scale=1),
    },
    "foils": {
        "SugarCrepe, without fine-tuning": _tested("foils", *_SUGARCREPE, "accuracy"),
        "… with shuffled images": _tested("foils", *_SUGARCREPE, "accuracy_shuffled"),
        "… by the vectors": _tested("vectors_foils", *_SUGARCREPE, "accuracy"),
        "… by the encoder alone": _tested("encoder_foils", *_SUGARCREPE, "accuracy"),
    },
}


def mean_and_range(values: Sequence[float]) -> str:
    mean = f"{statistics.fmean(values):.1f}"
    return f"{mean} ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else mean


def effect(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The mean gain seed by seed, with Student's 95% interval. The test set's own sampling is not in it."""
    gains = [one - other for one, other in zip(ours, theirs, strict=True)]
    gain = statistics.fmean(gains)
    if len(gains) < 2:
        return f"{gain:+.1f}, noise unknown"
    margin = _STUDENT_95[len(gains)] * statistics.stdev(gains) / sqrt(len(gains))
    verdict = ", within noise" if abs(gain) <= margin else ", wrong sign" if gain < 0 else ""
    return f"{gain:+.1f} ± {margin:.1f}{verdict}"


def pretraining_table(runs: Runs) -> str:
    rivals = [name for name in (ORDINARY, TEXT_ONLY) if name in runs]
    rows = []
    for title, figure in (_CLOZE | _SEEING).items():
        values = {
            name: list(map(figure, seeds))
            for name, seeds in runs.items()
            if name != TEXT_ONLY or title in _CLOZE
        }
        means = [mean_and_range(values[name]) if name in values else "" for name in runs]
        gains = [effect(values[SCENE_GRAPHS], values[name]) if name in values else "" for name in rivals]
        rows.append([title, *means, *gains])
    return _table(["Test, %", *runs, *(f"Gain over {name}" for name in rivals)], rows)


def vectors_table(runs: Runs) -> str:
    """Each model's recall, and where the shards have an encoder's vectors, its gain over those."""
    sides = ("image_retrieval", "text_retrieval")
    encoder = next(
        (seeds[0] for seeds in runs.values() if "encoder_image_retrieval" in seeds[0]["test"]), None
    )
    alone = [_tested(f"encoder_{side}", "r1")(encoder) for side in sides] if encoder else []
    rows = [["the encoder alone", "", "0", *(f"{value:.1f}" for value in alone), "", ""]] if alone else []
    for name, seeds in runs.items():
        recalls = [list(map(_tested(side, "r1"), seeds)) for side in sides]
        seconds = [run["cost"]["cpu_seconds"] for run in seeds if run["cost"]]
        minutes = f"{statistics.fmean(seconds) / 60:.1f}" if seconds else "unknown"
        gains = [effect(own, [theirs] * len(own)) for own, theirs in zip(recalls, alone, strict=False)]
        rows.append([name, str(len(seeds)), minutes, *map(mean_and_range, recalls), *gains])
    gain_titles = ["Gain, image", "Gain, text"] if alone else []
    return _table(
        ["Test, R@1 in %", "Seeds", "CPU-minutes", "Image retrieval", "Text retrieval", *gain_titles], rows
    )


def answering_table(sets: dict[str, Runs]) -> str:
    columns = []
    for runs in sets.values():
        values = {name: [run["test"] for run in seeds] for name, seeds in runs.items()}
        column = {name: mean_and_range(seeds) for name, seeds in values.items()}
        column["… with shuffled images"] = mean_and_range(
            [run["test_shuffled"] for run in runs[SCENE_GRAPHS]]
        )
        for name in (name for name in (SCRATCH, ORDINARY) if name in values):
            column[f"Gain over {name}"] = effect(values[SCENE_GRAPHS], values[name])
        columns.append(column)
    return _table(["Test, %", *sets], ([title, *(each[title] for each in columns)] for title in columns[0]))


def tasks_table(tasks: dict[str, Runs]) -> str:
    rows = []
    for task, runs in tasks.items():
        for title, figure in _TASKS[task].items():
            values = {}
            for start, seeds in runs.items():
                with suppress(KeyError):  # not every model has vectors, or a figure before fine-tuning
                    values[start] = list(map(figure, seeds))
            means = [mean_and_range(values[start]) if start in values else "" for start in STARTS]
            gains = [
                effect(values[SCENE_GRAPHS], values[start]) if start in values else "" for start in STARTS[:2]
            ]
            if values:
                rows.append([title, *means, *gains])
    return _table(["Test, %", *STARTS, *(f"Gain over {start}" for start in STARTS[:2])], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
