"""The few figures that open a report: in words, and each beside its baselines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from pretrain.report.curves import shown
from pretrain.report.runs import Comparison, RunRecord

_MOST_HEADLINES = 5
_VALIDATION = "the latest validation"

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
    "vectors_{}": "by the vectors alone",
    "encoder_{}": "the encoder alone",
    "{}_shuffled": "with shuffled images",
    "{}_chance": "chance",
}

Figures = Mapping[str, float]


class FormattedScore(NamedTuple):
    """One run's value of a metric and its baselines, formatted as percentages."""

    run: RunRecord
    value: str
    baselines: list[str]


class Headline(NamedTuple):
    """One figure of all the runs that have it, from one source, so that they compare."""

    sentence: str
    source: str
    scores: list[FormattedScore]
    seed_means: list[str]


def headlines_of(comparison: Comparison) -> list[Headline]:
    """Take each figure from the most trusted source that has it."""
    sources, headlines = _sources(comparison.runs), []
    for keys, sentence in _SENTENCES.items():
        for (source, by_run), key in product(sources.items(), keys):
            if having := {number: figures for number, figures in by_run.items() if key in figures}:
                note = ", on images that it was trained on" if _was_trained_on(by_run) else ""
                headlines.append(_headline(comparison, sentence, source + note, key, having))
                break
    return headlines[:_MOST_HEADLINES]


def _sources(runs: Sequence[RunRecord]) -> dict[str, dict[int, Figures]]:
    """Collect each run's figures from each evaluation and from validation, the most trusted first."""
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

    return {source: sources[source] for source in sorted(sources, key=distrust)}


def _was_trained_on(by_run: Mapping[int, Figures]) -> bool:
    counts = "images_seen_in_training", "images_seen_at_least"
    return any(figures.get(count) for figures in by_run.values() for count in counts)


def _headline(
    comparison: Comparison, sentence: str, source: str, key: str, by_run: Mapping[int, Figures]
) -> Headline:
    runs, values = comparison.runs, {number: figures[key] for number, figures in by_run.items()}
    scale = 100 if runs[0].is_percent(max(values.values())) else 1

    def percent(value: float) -> str:
        return shown(value / scale, is_share=True)

    def score(run: RunRecord) -> FormattedScore:
        known = {"matching_accuracy_chance": 0.5, **by_run[run.number]}
        names = {pattern.format(key): words for pattern, words in _BASELINES.items()}
        baselines = [f"{words} {percent(known[name])}" for name, words in names.items() if name in known]
        return FormattedScore(run, percent(known[key]), baselines)

    if "retrieval" in key and (pool := by_run[min(by_run)].get("retrieval_pool_images")):
        sentence += f", among {pool:,.0f}"
    scores = [score(run) for run in runs if run.number in by_run]
    return Headline(sentence, source, scores, comparison.cells(values, percent)[len(runs) :])
