"""What several commands share: a flag, and the ranks that a launcher may have started."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from pretrain.commandline import Parser

if TYPE_CHECKING:
    from pretrain.engine.ranks import Ranks


def add_encoding(parser: Parser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="that of a table; utf-8 by default")


def ranks_if_launched() -> AbstractContextManager["Ranks"]:
    """A lone process needs no DeepSpeed, which takes seconds to import."""
    if "RANK" in os.environ:
        from pretrain.engine.launcher import joined_ranks

        return joined_ranks()
    from pretrain.engine.ranks import Ranks

    return nullcontext(Ranks.alone())
