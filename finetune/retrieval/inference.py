"""Retrieval's `Predictor`: the recalls in a pool of images and captions, or the score of one pair."""

from typing import NamedTuple

import numpy as np
from jsonargparse import Namespace

from finetune.commands import Figures, Predictor
from finetune.retrieval.data import check_captioned
from finetune.retrieval.model import RetrievalModel
from pretrain.common.errors import InputError
from pretrain.engine.ranks import Ranks
from pretrain.evaluation.retrieval import Pool, choose_pools, retrieval_settings, retrieve
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver


class _Request(NamedTuple):
    model: RetrievalModel
    shards: Shards
    options: Namespace
    pools: list[Pool]


def read(model: RetrievalModel, shards: Shards, options: Namespace, labelled: bool) -> _Request:
    check_captioned(shards)
    pools = choose_pools(shards, options.retrieval_images, options.seed, options.retrieval_pools or 1)
    if pools[0].relevant.all():
        raise InputError(
            f"{shards}: every caption of the pool fits every image: there is nothing to choose among"
        )
    return _Request(model, shards, options, pools)


def predict(
    model: RetrievalModel, request: _Request, ranks: Ranks, batch_size: int, workers: int | None
) -> Figures:
    return retrieve(model, request.shards, ranks, **retrieval_settings(model, request.options))


def score(request: _Request, recalls: Figures) -> Figures:
    model, shards, _, pools = request
    seen = model.training_images.overlap(
        ImageResolver(shards), np.concatenate([pool.images for pool in pools])
    )
    return recalls | seen | {"cut_texts": model.report_cut(text for pool in pools for text in pool.texts)}


def ask(model: RetrievalModel, options: Namespace) -> Figures:
    return {"match": model.match(options.photograph, options.caption)}


PREDICTOR = Predictor(RetrievalModel, read, predict, score, ask=ask)
