"""The flags that the tasks' commands share. Each task declares its own in a `flags.py`, without torch."""

from pathlib import Path

from pretrain.commands.shared import add_model_and_shards
from pretrain.common.commandline import Parser


def shards_parser(program: str, about: str | None) -> Parser:
    """For a command that runs a model over shards."""
    parser = Parser(program, about)
    add_model_and_shards(parser)
    return parser


def asking_parser(program: str, about: str | None, text: str, *, draws: str = "") -> Parser:
    """For a command on one photograph and one `text`. One that `draws` something has --picture."""
    parser = Parser(program, about)
    parser.add_argument("model", type=Path, help="a fine-tuned model, such as RUN/model")
    parser.add_argument("photograph", type=Path, help="an image file")
    parser.add_argument(text)
    if draws:
        parser.add_argument("--picture", type=Path, metavar="FILE", help=f"draw {draws} into this file")
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser
