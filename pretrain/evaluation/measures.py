"""The two things that `vil-pretrain evaluate` does, each from its flags to its figures."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from pretrain.common.errors import InputError
from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.engine.totals import evaluate
from pretrain.evaluation.foils import read_foils, score_foils
from pretrain.evaluation.probes import probe
from pretrain.evaluation.retrieval import retrieve
from pretrain.inference.scorer import Scorer
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.stored import check_model_fits, load_model_for
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.objectives.losses import pretraining_losses
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def model_for(folder: Path, shards: Shards, allow_other_extractor: bool) -> PretrainingModel:
    """A pretrained model, all of whose objectives can be judged on `shards`."""
    model = load_model_for(PretrainingModel, folder, shards.extractor, allow_other_extractor)
    model.require_heads()
    shards.check_fit_for_pretraining()
    if (own := model.extractor.class_count) != (theirs := shards.extractor.class_count):
        raise InputError(f"{folder} predicts {own} region classes, but {shards} has {theirs}")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"{folder}: its weights are not all finite")
    return model


def measure_pretraining(shards: Shards, ranks: Ranks, options: Namespace) -> dict[str, Any]:
    model = model_for(options.model, shards, options.allow_other_extractor).to(ranks.device)
    if options.rerank and not model.vector_head:
        raise InputError(
            f"--rerank: {options.model} has no vectors, so its matching head ranks all pairs anyway"
        )
    seed, batch_size, objectives = options.seed, options.batch_size, ObjectivesConfig()
    with fast_inference(ranks.device):
        log.info(f"losses over {shards.caption_count:,} pairs")
        losses = evaluate(
            model,
            ranks,
            source=PretrainingBatches(shards, model.tokenizer, model.config, objectives, seed),
            losses=pretraining_losses,
            weights=asdict(objectives.weights),
            micro_batch_size=batch_size,
        )
        log.info("matching and the cloze test")
        # The matching accuracy of the masked pairs gives way to that of the whole and balanced ones.
        figures = losses | probe(model, shards, ranks, seed=seed, batch_size=batch_size)
        if pool := options.retrieval_images:
            log.info(f"retrieval among at most {pool:,} images")
            search = {"pools": options.retrieval_pools or 1, "rerank": options.rerank or 0}
            figures |= retrieve(model, shards, ranks, pool=pool, seed=seed, batch_size=batch_size, **search)
    if figures["matching_accuracy"] is None:
        log.warning("%s: no caption has an image that lacks it, so matching cannot be measured", shards)
    return {"pairs": shards.caption_count, **figures}


def measure_foils(shards: Shards, ranks: Ranks, options: Namespace) -> dict[str, Any]:
    categories, model = read_foils(options.foils), Scorer.load(options.model, matching=True)
    check_model_fits(model, shards.extractor, options.allow_other_extractor)
    figures = score_foils(model, shards, categories, ranks, seed=options.seed, batch_size=options.batch_size)
    return {"foils": figures}
