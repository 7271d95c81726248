"""The few figures that open a report: in words, and each beside its baselines."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from pretrain.report.curves import shown
from pretrain.report.runs import Group, RunRecord, cells

_MOST_HEADLINES = 5
_VALIDATION = "the latest validation"
_TASKS_IN_PERCENT = ("VQA", "Grounding", "VCR")

# By their keys in `evaluate` or in validation, the most telling first. Of two keys, the first found counts.
_SENTENCES = {
    ("image_retrieval_r1",): "Finds the right image for a caption",
    ("text_retrieval_r1",): "Finds a right caption for an image",
    ("matching_accuracy",): "Tells a true caption from another image's",
    ("cloze_overall_top1", "object_accuracy"): "Fills in masked words of a caption",
    ("foils_sugarcrepe_overall_accuracy",): "Prefers a caption to its SugarCrepe foil",
    ("foils_valse_overall_accuracy",): "Prefers a caption to its VALSE foil",
    ("ranking_accuracy",): "Ranks a true pair above its negatives",
    ("q_a",): "Chooses the right answer",
    ("qa_r",): "Chooses the right rationale",
    ("q_ar",): "Chooses both",
    ("overall", "accuracy"): "Gives the right answer",
    ("map",): "Detects objects (mean average precision)",
}
_BASELINES = {
    "vectors_{}": "without reranking",
    "encoder_{}": "the encoder alone",
    "{}_shuffled": "with shuffled images",
    "{}_chance": "chance",
}

Figures = Mapping[str, float]


class Score(NamedTuple):
    """One run's figure, as text."""

    run: RunRecord
    value: str
    baselines: list[str]


class Headline(NamedTuple):
    """One figure of all the runs that have it, from one source, so that they compare."""

    sentence: str
    source: str
    scores: list[Score]
    seed_means: list[str]


def headlines_of(runs: Sequence[RunRecord], seeds: Sequence[Group]) -> list[Headline]:
    sources = _sources(runs)
    found = (next(_headlines(keys, words, sources, runs, seeds), None) for keys, words in _SENTENCES.items())
    return list(filter(None, found))[:_MOST_HEADLINES]


def _sources(runs: Sequence[RunRecord]) -> list[tuple[str, dict[int, Figures]]]:
    """Each evaluation, and validation, with the figures of each run. The one to trust most comes first."""
    sources = defaultdict[str, dict[int, Figures]](dict)
    for run in runs:
        for flags, figures in run.evaluations.items():
            if "--shuffle_images" not in flags:
                sources[f"evaluate {flags}"][run.number] = {
                    k.replace(".", "_"): v for k, v in figures.items()
                }
        if names := [name for name in run.curves if name.startswith("validation_")]:
            latest = {name.removeprefix("validation_"): run.curves[name].latest for name in names}
            sources[_VALIDATION][run.number] = latest

    def distrust(source: str) -> tuple[object, ...]:
        return _was_trained_on(sources[source]), -len(sources[source]), source == _VALIDATION, source

    return [(source, sources[source]) for source in sorted(sources, key=distrust)]


def _was_trained_on(by_run: Mapping[int, Figures]) -> bool:
    counts = "images_seen_in_training", "images_seen_at_least"
    return any(figures.get(count) for figures in by_run.values() for count in counts)


def _headlines(
    keys: Sequence[str],
    sentence: str,
    sources: Sequence[tuple[str, dict[int, Figures]]],
    runs: Sequence[RunRecord],
    seeds: Sequence[Group],
) -> Iterator[Headline]:
    """The headline that each source would give."""
    for source, by_run in sources:
        for key in keys:
            if not (values := {number: own[key] for number, own in by_run.items() if key in own}):
                continue
            scale = 100 if runs[0].kind in _TASKS_IN_PERCENT or max(values.values()) > 1 else 1
            percent = partial(_percent, scale=scale)
            scores = [
                Score(run, percent(values[run.number]), _baselines(key, by_run[run.number], scale))
                for run in runs
                if run.number in values
            ]
            pool = by_run[min(values)].get("retrieval_pool_images") if "retrieval" in key else None
            yield Headline(
                sentence + (f", among {pool:,.0f}" if pool else ""),
                source + ", on images that it was trained on" * _was_trained_on(by_run),
                scores,
                cells(values, [], seeds, percent),
            )


def _baselines(key: str, figures: Figures, scale: float) -> list[str]:
    known = {"matching_accuracy_chance": 0.5, **figures}
    names = {pattern.format(key): words for pattern, words in _BASELINES.items()}
    return [f"{words} {_percent(known[name], scale)}" for name, words in names.items() if name in known]


def _percent(value: float, scale: float) -> str:
    return shown(value / scale, is_share=True)
