"""Measure the loss and the accuracy of each objective, over every pair of the shards, with fixed masks."""

from dataclasses import asdict

from pretrain.commandline import Parser, print_result
from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.engine.totals import evaluate
from pretrain.errors import InputError
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.start import load_model_for
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.objectives.losses import pretraining_losses
from pretrain.shards.arguments import add_model_and_shards
from pretrain.shards.reader import Shards


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)

    shards = Shards(options.shards)
    shards.check_fit_for_pretraining()
    model = load_model_for(PretrainingModel, options.model, shards.extractor, options.allow_other_extractor)
    if model.extractor.class_count != shards.extractor.class_count:
        raise InputError(
            f"{options.model} predicts {model.extractor.class_count} region classes,"
            f" but {shards} has {shards.extractor.class_count}"
        )
    ranks, objectives = Ranks.alone(), ObjectivesConfig()
    with fast_inference(ranks.device):
        figures = evaluate(
            model.to(ranks.device),
            ranks,
            source=PretrainingBatches(shards, model.tokenizer, model.config, objectives, seed=0),
            losses=pretraining_losses,
            weights=asdict(objectives.weights),
            micro_batch_size=options.batch_size,
        )
    rounded = {name: round(value, 4) for name, value in figures.items()}
    print_result({"pairs": shards.caption_count, **rounded}, options.json)
