"""The official VQA accuracy of a results file, in percent."""

import logging
from pathlib import Path
from typing import Any

from finetune.vqa.metric import score
from finetune.vqa.questions.joining import read_annotated_results
from pretrain.common.commandline import Parser, print_result
from pretrain.corpora.columns import TableOptions, add_table_flags

log = logging.getLogger(__name__)


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("results", type=Path, help="as `predict` writes them")
    parser.add_argument(
        "--annotations", type=Path, required=True, metavar="FILE", help="or questions with their answers"
    )
    add_table_flags(parser, "answer", "question_id")
    parser.add_argument("--json", action="store_true", help="also gives the accuracy per question type")
    options = parser.parse_args(arguments)

    results = read_annotated_results(options.results, options.annotations, TableOptions.of(options))
    print_scores(score(results), options.json)


def print_scores(scores: dict[str, Any], as_json: bool) -> None:
    if count := scores["scored_by_exact_match"]:
        log.info(
            "%d of %d questions have a single answer or ready scores, and are scored by exact match",
            count,
            scores["questions"],
        )
    if not as_json:
        del scores["per_question_type"]
    print_result(scores, as_json)
