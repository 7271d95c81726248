"""What the commands that run a model share: their arguments, and a launcher's ranks."""

import argparse
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pretrain.common.commandline import Parser, positive_int
from pretrain.common.environment import Launch
from pretrain.shards.storage.location import location_argument

if TYPE_CHECKING:
    from pretrain.engine.ranks import Ranks

SHARDS_HELP = "one shard set or several: folders, or http, https or s3 URLs"


def cosine(text: str | float) -> float:
    """Read a flag's value that is a similarity of two vectors."""
    with suppress(ValueError):
        if -1 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a cosine from -1 to 1")


def add_model_and_shards(parser: Parser, *, required: bool = True) -> None:
    """The arguments of a command that runs a model over shards."""
    parser.add_argument("model", type=Path, help="an exported model, such as RUN/model, or its hub name")
    parser.add_argument("--shards", type=location_argument, nargs="+", required=required, help=SHARDS_HELP)
    parser.add_argument("--batch_size", type=positive_int, default=128, metavar="N")
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16"],
        default="fp32",
        help="bf16 is faster on a GPU, and less exact",
    )
    parser.add_argument(
        "--allow_other_extractor", action="store_true", help="accept shards that the model was not made for"
    )


def ranks_if_launched() -> AbstractContextManager["Ranks"]:
    """A lone process needs no DeepSpeed, which takes seconds to import."""
    if Launch.from_environment().launched:
        from pretrain.engine.zero.process_group import joined_ranks

        return joined_ranks()
    from pretrain.engine.ranks import Ranks

    return nullcontext(Ranks.alone())
