"""The work of `vil-pretrain evaluate`: the metrics of pretraining's heads, or those of foil benchmarks."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from jsonargparse import Namespace

from pretrain.common.accuracy import accuracy
from pretrain.common.errors import InputError
from pretrain.engine.ranks import Ranks
from pretrain.engine.totals import COUNT, mean_metrics, summed_totals
from pretrain.evaluation.foils import read_foils, score_foils
from pretrain.evaluation.probes import probe
from pretrain.evaluation.retrieval import retrieval_settings, retrieve
from pretrain.inference.images import check_same_encoder
from pretrain.inference.loop import epoch_with_progress
from pretrain.inference.scorer import Scorer
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.stored import check_model_fits
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import TEXT_OBJECTIVES, ObjectivesConfig
from pretrain.objectives.losses import pretraining_losses
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver

log = logging.getLogger(__name__)

_HEADS = {
    **dict.fromkeys(TEXT_OBJECTIVES, "token_transform.0"),
    "region": "region_decoder",
    "matching": "matching_decoder",
}
"""For each objective, a layer that only its loss trains."""


def model_for(folder: Path, shards: Shards, allow_other_extractor: bool) -> PretrainingModel:
    """Load a pretrained model, all of whose objectives can be judged on `shards`."""
    model = PretrainingModel.from_pretrained(folder)
    check_model_fits(model, shards.extractor, allow_other_extractor)
    model.require_heads()
    shards.check_fit_for_pretraining()
    if (own := model.extractor.class_count) != (theirs := shards.extractor.class_count):
        raise InputError(f"{folder} predicts {own} region classes, but {shards} has {theirs}")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"{folder}: its weights are not all finite")
    return model


def measure_pretraining(shards: Shards, ranks: Ranks, options: Namespace) -> dict[str, Any]:
    """Compute the metrics of every head that the model has trained."""
    model = model_for(options.model, shards, options.allow_other_extractor).to(ranks.device)
    check_same_encoder(model, shards)
    search = retrieval_settings(model, options)
    if options.rerank:
        model.require_trained(_HEADS["matching"])
    trained = {name for name, layer in _HEADS.items() if model.is_trained(layer)}
    if untrained := [name for name in _HEADS if name not in trained]:
        log.warning(f"{options.model}: no figures for {', '.join(untrained)}, whose heads were never trained")

    resolver = ImageResolver(shards)
    images = np.flatnonzero(resolver.captioned())
    metrics = {"pairs": shards.caption_count, **model.training_images.overlap(resolver, images)}
    log.info(f"losses over {shards.caption_count:,} pairs")
    metrics |= _losses(model, shards, ranks, options, trained, len(images))
    log.info("matching and the cloze test")
    # The matching accuracy of the masked pairs gives way to that of the whole and balanced ones.
    metrics |= probe(model, shards, ranks, options.seed, options.batch_size, trained)
    if (pool := options.retrieval_images) and (model.vector_head or "matching" in trained):
        log.info(f"retrieval among at most {pool:,} images")
        metrics |= retrieve(model, shards, ranks, **search)
    if "matching" in trained and metrics["matching_accuracy"] is None:
        log.warning("%s: no caption has an image that lacks it, so matching cannot be measured", shards)
    return metrics


def _losses(
    model: PretrainingModel, shards: Shards, ranks: Ranks, options: Namespace, trained: set[str], images: int
) -> dict[str, Any]:
    """The losses and accuracies on masked pairs, at the paper's rates."""
    objectives = ObjectivesConfig()
    weights = {name: weight * (name in trained) for name, weight in asdict(objectives.weights).items()}
    source = PretrainingBatches(shards, model.tokenizer, model.config, objectives, options.seed)
    batches = epoch_with_progress(source, options.batch_size, ranks)
    rows = summed_totals(pretraining_losses, model, batches, weights, ranks)
    metrics: dict[str, Any] = mean_metrics(rows, weights)
    choices = {"matching": 2, "region": model.extractor.class_count or model.extractor.feature_width}
    for name, row in zip(weights, rows, strict=True):
        if (share := metrics.get(key := f"{name}_accuracy")) is not None:
            # These are summed by batch, so the interval is that of one target an image: never too narrow.
            independent = np.full(min(images, int(row[COUNT])), share)
            metrics |= accuracy(key, independent, 1 / choices.get(name, model.tokenizer.size)) | {key: share}
    return metrics


def measure_foils(shards: Shards, ranks: Ranks, options: Namespace) -> dict[str, Any]:
    """Score the benchmarks that --foils names."""
    categories, model = read_foils(options.foils), Scorer.from_pretrained(options.model)
    model.require_trained(_HEADS["matching"])
    check_model_fits(model, shards.extractor, options.allow_other_extractor)
    check_same_encoder(model, shards)
    return score_foils(model, shards, categories, ranks, seed=options.seed, batch_size=options.batch_size)
