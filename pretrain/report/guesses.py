"""An example as a run's objectives would mask it, and what its model then guesses."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pretrain.model.packing import Indices, pack_regions, pack_text
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.prompts import likeliest
from pretrain.model.tokenizer import Tokens
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, TOKEN, MaskedText, mask_regions, mask_text
from pretrain.report.examples import Example
from pretrain.report.samples import first_synonym

_GUESSES = 3
_SEED = 0
_DRAWS = 16


class Target(NamedTuple):
    objective: str
    truth: str
    guesses: dict[str, float]


class Guesses(NamedTuple):
    match: float
    """The probability of a match, with nothing masked."""
    seen: list[tuple[str, str]]
    """The caption as the model saw it, in stretches, each with the objective that it is a target of."""
    tokens: list[Target]
    regions: dict[int, Target]
    """By the region's number. Those of a model without region classes have no guesses."""


def guess(model: PretrainingModel, objectives: ObjectivesConfig, example: Example) -> Guesses:
    tokenizer, images, image_token = model.tokenizer, [example.regions], model.config.image_token
    tokens = tokenizer.encode([example.graph["text"]], model.config.max_tokens)
    position, masked = _telling_masks(model, objectives, example, tokens)
    targets = masked.objectives != NO_TARGET
    counts = np.array([len(example.regions.boxes)])
    chosen, hidden = mask_regions(counts, position, _SEED, objectives.rate("region"))
    predictions = model.infer(
        pack_text(masked.ids, tokens.lengths, targets), pack_regions(images, image_token, hidden, chosen)
    )

    words = [
        Target(
            TEXT_OBJECTIVES[masked.objectives[row]],
            tokenizer.spelling(tokens.ids[row]),
            likeliest(logits, tokenizer.spelling, _GUESSES),
        )
        for row, logits in zip(np.flatnonzero(targets), predictions.tokens, strict=True)
    ]
    class_name = partial(first_synonym, model.extractor.class_names)
    regions = {
        region: Target("region", example.labels[region], likeliest(logits, class_name, _GUESSES))
        if example.labels
        else Target("region", "", {})
        for region, logits in zip(np.flatnonzero(chosen).tolist(), predictions.regions, strict=True)
    }
    seen = _seen(model, example.graph["text"], tokens, masked)
    return Guesses(model.match(example.regions, example.graph["text"]), seen, words, regions)


def _telling_masks(
    model: PretrainingModel, objectives: ObjectivesConfig, example: Example, tokens: Tokens
) -> tuple[Indices, MaskedText]:
    """Of a few draws, the first that hides a node; or else any token; or else nothing."""

    def worth(draw: tuple[Indices, MaskedText]) -> tuple[bool, bool]:
        hidden = draw[1].objectives[draw[1].ids == model.tokenizer.mask_id]
        return bool((hidden != TOKEN).any()), bool(len(hidden))

    positions = example.number * _DRAWS + np.arange(_DRAWS)[:, None]
    draws = (
        (position, mask_text([example.graph], tokens, position, _SEED, objectives, model.tokenizer))
        for position in positions
    )
    return max(draws, key=worth)


def _seen(model: PretrainingModel, text: str, tokens: Tokens, masked: MaskedText) -> list[tuple[str, str]]:
    stretches, done = [], 0
    for row in np.flatnonzero(masked.objectives != NO_TARGET):
        start, end = tokens.spans[row]
        stand_in = model.tokenizer.spelling(masked.ids[row])
        stretches += [(text[done:start], ""), (stand_in, TEXT_OBJECTIVES[masked.objectives[row]])]
        done = end
    return [*stretches, (text[done : tokens.spans[:, 1].max()], "")]
