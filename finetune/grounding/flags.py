"""The flags of `vil-finetune`'s commands for a grounding model."""

import argparse
from contextlib import suppress
from pathlib import Path

from finetune.flags import asking_parser, shards_parser
from pretrain.common.commandline import Parser
from pretrain.corpora.columns import add_table_flags


def evaluate(program: str, arguments: list[str]) -> None:
    """The percent of expressions whose chosen box overlaps the true one by half, and the most it could be."""
    parser = _parser(program, evaluate.__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.run("finetune.grounding.commands:evaluate", arguments)


def predict(program: str, arguments: list[str]) -> None:
    """Write the chosen box for each expression of a file. A table needs no boxes of its own."""
    parser = _parser(program, predict.__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv, .tsv or .jsonl")
    parser.run("finetune.grounding.commands:predict", arguments)


def ask(program: str, arguments: list[str]) -> None:
    """Find the box that a phrase refers to: x1, y1, x2, y2 in the photograph's pixels."""
    parser = asking_parser(program, ask.__doc__, "phrase", draws="the box")
    parser.add_argument(
        "--boxes", type=_box, nargs="+", metavar="X1,Y1,X2,Y2", help="candidates, in place of the extractor's"
    )
    parser.run("finetune.grounding.commands:ask", arguments)


def _box(text: str | list[float]) -> list[float]:
    with suppress(ValueError):
        if len(box := list(map(float, text.split(",") if isinstance(text, str) else text))) == 4:
            return box
    raise argparse.ArgumentTypeError(f"{text!r} is not four numbers with commas between them")


def _parser(program: str, about: str | None) -> Parser:
    parser = shards_parser(program, about)
    parser.add_argument("--refs", type=Path, required=True, metavar="FILE", help="a refs file, or a table")
    parser.add_argument("--instances", type=Path, metavar="FILE", help="if not the one beside a refs file")
    parser.add_argument("--split", metavar="NAME", help="such as val or testA, if the file has several")
    add_table_flags(parser, "image", "phrase")
    return parser
