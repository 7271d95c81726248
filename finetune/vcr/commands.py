"""`vil-finetune evaluate`, `predict` and `ask`, for a VCR model."""

import logging
from pathlib import Path

from jsonargparse import Namespace

from finetune.running import (
    asked_model,
    asking_parser,
    model_and_shards,
    print_shares,
    report_figures,
    running,
)
from finetune.vcr.batches import VcrBatches, read_examples, with_shuffled_images, within_reach
from finetune.vcr.metric import accuracies, all_scores, leaderboard
from finetune.vcr.model import VcrModel
from finetune.vcr.task import warn_if_objects_lack
from pretrain.commandline import Parser
from pretrain.commands.shared import add_model_and_shards
from pretrain.corpora.columns import TableOptions, add_table_flags
from pretrain.inference.outputs import TABLE_SUFFIXES, prepare_destination, write_table
from pretrain.shards.location import location_argument
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def evaluate(program: str, arguments: list[str]) -> None:
    """The percent of questions with the right answer (q_a), the right rationale (qa_r), and both (q_ar)."""
    parser = _parser(program, evaluate.__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    model, batches = _model_and_batches(options, labelled=True)
    with running(model) as ranks:
        figures = accuracies(all_scores(model, batches, ranks, _questions_at_once(options, batches)), batches)
        report_figures(figures | {"questions": len(batches)}, options, ranks)


def predict(program: str, arguments: list[str]) -> None:
    """Write the probability of every choice, in the layout of VCR's leaderboard. No labels are read."""
    parser = _parser(program, predict.__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv, .tsv or .jsonl")
    options = parser.parse_args(arguments)
    prepare_destination(options.out, TABLE_SUFFIXES, [options.questions])
    model, batches = _model_and_batches(options, labelled=False)
    with running(model) as ranks:
        scores = all_scores(model, batches, ranks, _questions_at_once(options, batches))
        ranks.on_main(lambda: write_table(options.out, *leaderboard(scores, batches)))
    log.info("wrote %d rows to %s", len(batches), options.out)


def ask(program: str, arguments: list[str]) -> None:
    """Choose among answers to a question about a photograph, or among rationales for one answer."""
    parser = asking_parser(program, ask.__doc__, "question")
    parser.add_argument("--choices", nargs="+", required=True, metavar="TEXT")
    parser.add_argument("--answer", metavar="TEXT", help="makes the choices rationales for this answer")
    options = parser.parse_args(arguments)
    model = asked_model(VcrModel, options)
    shares = model.choose(options.photograph, options.question, options.choices, answer=options.answer)
    print_shares(shares, "choice", options.json)


def _parser(program: str, about: str | None) -> Parser:
    parser = Parser(program, about)
    add_model_and_shards(parser)
    parser.add_argument(
        "--questions", type=Path, required=True, metavar="FILE", help="VCR's, A-OKVQA's, or a table"
    )
    parser.add_argument(
        "--object_shards", type=location_argument, nargs="+", help="the images at the metadata's boxes"
    )
    parser.add_argument(
        "--shuffle_images", action="store_true", help="show each question another's image, as a control"
    )
    add_table_flags(parser, "image", "question", "choices", "answer")
    return parser


def _model_and_batches(options: Namespace, *, labelled: bool) -> tuple[VcrModel, VcrBatches]:
    model, shards = model_and_shards(VcrModel, options)
    objects = Shards(options.object_shards, like=shards) if options.object_shards else None
    examples = read_examples(
        [options.questions], TableOptions.of(options), shards, objects, labelled=labelled
    )
    warn_if_objects_lack(examples, shards, objects, "object_shards")
    examples = within_reach(examples, model)
    if options.shuffle_images:
        examples = with_shuffled_images(examples)
    return model, VcrBatches(shards, objects, model.packer, examples, after_every_answer=not labelled)


def _questions_at_once(options: Namespace, batches: VcrBatches) -> int:
    """--batch_size counts pairs, as for the other tasks, and a question makes up to 20."""
    return max(1, options.batch_size // (batches.shape[0] * batches.shape[1]))
