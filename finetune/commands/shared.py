"""What several commands share: a flag, and the ranks that a launcher may have started."""

from pretrain.commandline import Parser
from pretrain.commands.shared import ranks_if_launched

__all__ = ["add_encoding", "ranks_if_launched"]


def add_encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="that of a table; utf-8 by default")
