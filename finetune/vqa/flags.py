"""The flags of `vil-finetune`'s commands for a VQA model."""

import argparse
from pathlib import Path

from finetune.flags import asking_parser, shards_parser
from pretrain.commands.bulk import add_model_and_images
from pretrain.common.commandline import Parser, positive_int
from pretrain.corpora.columns import add_table_flags

RANKINGS = ["attention", "gradcam"]


def evaluate(program: str, arguments: list[str]) -> None:
    """The official VQA accuracy on annotated questions, in percent: `predict` and `score` at once."""
    parser = _annotated_parser(program, evaluate.__doc__)
    parser.add_argument("--json", action="store_true", help="also gives the accuracy per question type")
    parser.run("finetune.vqa.commands.evaluate:main", arguments)


def predict(program: str, arguments: list[str]) -> None:
    """Answer each question of a file, and write EvalAI's JSON, or its rows with answer and confidence."""
    parser = Parser(program, predict.__doc__)
    add_model_and_images(parser)
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE", help="JSON, or a table")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a .csv or .tsv, or else EvalAI's JSON"
    )
    parser.add_argument(
        "--shuffle_images", action="store_true", help="show each question another's image, as a control"
    )
    add_table_flags(parser, "image", "question", "question_id")
    parser.run("finetune.vqa.commands.predict:main", arguments)


def ask(program: str, arguments: list[str]) -> None:
    """Answer a question about a photograph, and show the likeliest answers."""
    parser = asking_parser(program, ask.__doc__, "question", draws="the attended boxes")
    parser.add_argument("--top", type=positive_int, default=5, metavar="N", help="answers to show")
    parser.run("finetune.vqa.commands.ask:main", arguments)


def faithfulness(program: str, arguments: list[str]) -> None:
    """The accuracy that is left when only the top or bottom regions of a ranking are kept, in percent."""
    parser = _annotated_parser(program, faithfulness.__doc__)
    parser.add_argument("--ranking", nargs="+", choices=RANKINGS, default=RANKINGS, help="of the regions")
    parser.add_argument("--keep", nargs="+", type=_percent, default=[10, 20], metavar="N", help="percent")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.run("finetune.vqa.commands.faithfulness:main", arguments)


def _percent(text: str | float) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 100")
    return float(text)


def _annotated_parser(program: str, about: str | None) -> Parser:
    parser = shards_parser(program, about)
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE", help="JSON, or a table")
    parser.add_argument("--annotations", type=Path, metavar="FILE", help="unless the questions have answers")
    add_table_flags(parser, "image", "question", "answer", "question_id")
    return parser
