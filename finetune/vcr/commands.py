"""`vil-finetune evaluate`, `predict` and `ask`, for a VCR model."""

import logging

from jsonargparse import Namespace

from finetune.running import asked_model, model_and_shards, print_shares, report_figures, running
from finetune.vcr.batches import VcrBatches, drop_untrained_rationales, read_examples, with_shuffled_images
from finetune.vcr.metric import accuracies, all_scores, leaderboard
from finetune.vcr.model import VcrModel
from finetune.vcr.task import warn_if_objects_lack
from pretrain.corpora.columns import TableOptions
from pretrain.inference.outputs import TABLE_SUFFIXES, prepare_destination, write_table
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def evaluate(options: Namespace) -> None:
    model, batches = _model_and_batches(options, labelled=True)
    with running(model) as ranks:
        figures = accuracies(all_scores(model, batches, ranks, _questions_at_once(options, batches)), batches)
        report_figures(figures | {"questions": len(batches)}, options, ranks)


def predict(options: Namespace) -> None:
    prepare_destination(options.out, TABLE_SUFFIXES, [options.questions])
    model, batches = _model_and_batches(options, labelled=False)
    with running(model) as ranks:
        scores = all_scores(model, batches, ranks, _questions_at_once(options, batches))
        ranks.on_main(lambda: write_table(options.out, *leaderboard(scores, batches)))
    log.info("wrote %d rows to %s", len(batches), options.out)


def ask(options: Namespace) -> None:
    model = asked_model(VcrModel, options)
    shares = model.choose(options.photograph, options.question, options.choices, answer=options.answer)
    print_shares(shares, "choice", options.json)


def _model_and_batches(options: Namespace, *, labelled: bool) -> tuple[VcrModel, VcrBatches]:
    model, shards = model_and_shards(VcrModel, options)
    objects = Shards(options.object_shards, like=shards) if options.object_shards else None
    examples = read_examples(
        [options.questions], TableOptions.of(options), shards, objects, labelled=labelled
    )
    warn_if_objects_lack(examples, shards, objects, "object_shards")
    examples = drop_untrained_rationales(examples, model)
    if options.shuffle_images:
        examples = with_shuffled_images(examples)
    return model, VcrBatches(shards, objects, model.packer, examples, after_every_answer=not labelled)


def _questions_at_once(options: Namespace, batches: VcrBatches) -> int:
    """--batch_size counts pairs, as for the other tasks, and a question makes up to 20."""
    return max(1, options.batch_size // (batches.shape[0] * batches.shape[1]))
