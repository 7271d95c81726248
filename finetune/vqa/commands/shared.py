"""A flag that several commands share."""

from pretrain.commandline import Parser


def add_encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="that of a table; utf-8 by default")
