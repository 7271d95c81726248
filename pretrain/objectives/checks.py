"""Refusing, before a run, data on which it could not learn what it should. Each check judges a sample."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pretrain.common.errors import InputError
from pretrain.common.migrations import refuse
from pretrain.engine.run.folder import Run
from pretrain.model.stored import StoredModel
from pretrain.objectives.survey import sample_graphs
from pretrain.shards.order import Indices
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_SAMPLE = 512
_MANY_CUT = 0.1
_FEW_NEGATIVES = 0.5


def check_cut_texts(texts: Sequence[str], model: StoredModel, run: Run, what: str) -> None:
    """Refuse to cut a tenth of the texts, unless the user chose the limit. `what` is such as "questions"."""
    sample, limit = texts[:: 1 + len(texts) // (_SAMPLE + 1)], model.config.max_tokens
    if (share := model.tokenizer.count_cut(sample, limit) / max(1, len(sample))) >= _MANY_CUT:
        problem = f"about {share:.0%} of the {what} are cut at model.max_tokens = {limit}"
        if run.checkpoint or "model.max_tokens" in run.by_hand:
            log.warning(problem)
        else:
            enough = np.quantile(model.tokenizer.encode(sample, 2**20).lengths, 0.99, method="higher")
            refuse(f"{problem}; give --model.max_tokens {enough} to keep nearly all, or {limit} to cut them")


def check_pairs(
    model: StoredModel,
    run: Run,
    shards: Shards,
    negatives_at: Callable[[Indices], NDArray[np.bool_]] | None,
    key: str,
) -> None:
    """Refuse many cut captions, and too few negatives if any are wanted. `key` is the shards' setting."""
    try:
        texts = [graph["text"] for graph in sample_graphs(shards, _SAMPLE)]
    except InputError:  # damage is for the run to count or report, when it gets there
        texts = []
    check_cut_texts(texts, model, run, f"captions of {key}")
    if negatives_at and (found := negatives_at(np.arange(_SAMPLE))).mean() < _FEW_NEGATIVES:
        refuse(
            f"{key} has {'too few' if found.any() else 'no'} negatives, as its captions read alike or are"
            " of one image, so matching can be neither learnt nor measured on it"
        )
