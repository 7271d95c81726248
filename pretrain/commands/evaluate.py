"""Measure a pretrained model on shards: its losses, matching, the cloze test, and retrieval."""

import logging
from dataclasses import asdict
from typing import Any

from jsonargparse import Namespace

from pretrain.commandline import Parser, print_result
from pretrain.commands.shared import add_model_and_shards, ranks_if_launched
from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.engine.totals import evaluate
from pretrain.evaluation.loading import model_for
from pretrain.evaluation.probes import probe
from pretrain.evaluation.retrieval import retrieve
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.objectives.losses import pretraining_losses
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_LARGEST_POOL = 5000  # COCO's largest test; its scores take 500 MB


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    parser.add_argument(
        "--retrieval_images",
        type=int,
        default=200,
        metavar="N",
        help="the pool, whose cost grows with its square: 200 by default, 1000 in the paper, 0 for none",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the masks, the other images and the pool")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if not 0 <= options.retrieval_images <= _LARGEST_POOL:
        parser.error(f"--retrieval_images must be from 0 to {_LARGEST_POOL}")
    if not 0 <= options.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")

    shards = Shards(options.shards)
    model = model_for(options.model, shards, options.allow_other_extractor)
    with ranks_if_launched() as ranks, fast_inference(ranks.device):
        figures = _measure(model.to(ranks.device), shards, ranks, options)
    if figures["matching_accuracy"] is None:
        log.warning("%s: no caption has an image that lacks it, so matching cannot be measured", shards)
    if ranks.is_main:
        print_result(_rounded(figures), options.json)


def _measure(model: PretrainingModel, shards: Shards, ranks: Ranks, options: Namespace) -> dict[str, Any]:
    seed, batch_size, objectives = options.seed, options.batch_size, ObjectivesConfig()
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
        figures |= retrieve(model, shards, ranks, pool=pool, seed=seed, batch_size=batch_size)
    return {"pairs": shards.caption_count, **figures}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(part) for name, part in value.items()}
    return round(value, 4) if isinstance(value, float) else value
