"""Warnings, before a run, of data that would make its figures mislead. Each judges from a small sample."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.survey import sample_graphs
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_SAMPLE = 512
_MANY_CUT = 0.1
_FEW_NEGATIVES = 0.5


def warn_of_cut_texts(texts: Sequence[str], tokenizer: Tokenizer, max_tokens: int, what: str) -> None:
    """`what` names the texts in the warning, such as "questions"."""
    sample = texts[:: 1 + len(texts) // (_SAMPLE + 1)]
    if (share := np.mean(tokenizer.encode(sample, max_tokens + 1).lengths > max_tokens)) >= _MANY_CUT:
        log.warning(f"about {share:.0%} of the {what} are cut at model.max_tokens = {max_tokens}; raise it")


def warn_of_misleading_pairs(
    tokenizer: Tokenizer,
    max_tokens: int,
    shards: Shards,
    negatives_at: Callable[[Indices], NDArray[np.bool_]],
    key: str,
) -> None:
    """Of captions that are cut, and of too few negatives. `key` is the setting that names the shards."""
    if not log.isEnabledFor(logging.WARNING):  # only the main rank is heard
        return
    with suppress(InputError):  # damage is for the run to count or report, when it gets there
        texts = [graph["text"] for graph in sample_graphs(shards, _SAMPLE)]
        warn_of_cut_texts(texts, tokenizer, max_tokens, f"captions of {key}")
        found = negatives_at(np.arange(_SAMPLE))
        if found.sum() < _FEW_NEGATIVES * found.size:
            log.warning(
                f"{key} has {'too few' if found.any() else 'no'} negatives, as its captions read alike"
                " or are of one photograph, so its accuracy in matching or ranking means nothing"
            )
