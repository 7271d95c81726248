"""The flags shared by the commands that run a model."""

import argparse
from contextlib import suppress
from functools import partial
from pathlib import Path

from pretrain.common.commandline import Parser, positive_int
from pretrain.shards.storage.location import location_argument

SHARDS_HELP = "one shard set or several: folders, or http, https or s3 URLs"
_LARGEST_POOL = 5000  # COCO's largest test; its scores take 500 MB


def cosine(text: str | float) -> float:
    """Read a flag's value that is a similarity of two vectors."""
    with suppress(ValueError):
        if -1 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a cosine from -1 to 1")


def add_model_and_shards(parser: Parser, *, required: bool = True) -> None:
    """Add the arguments of a command that runs a model over shards."""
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


def add_model_and_images(parser: Parser) -> None:
    """Add the arguments of a command that takes image files as well as shards."""
    add_model_and_shards(parser, required=False)
    parser.add_argument("--images", type=Path, metavar="DIR", help="image files, to extract on the way")
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_pool_flags(parser: Parser, *, default: int, fewest: int) -> None:
    """Add the flags of an evaluation by retrieval, in a pool of at least `fewest` images."""
    parser.add_argument(
        "--retrieval_images",
        type=partial(_whole_number, fewest, _LARGEST_POOL),
        default=default,
        metavar="N",
        help="the pool: 1000 in the paper. Without vectors, the cost grows with its square",
    )
    parser.add_argument(
        "--retrieval_pools", type=positive_int, metavar="N", help="average over up to N disjoint pools"
    )
    parser.add_argument(
        "--rerank", type=positive_int, metavar="N", help="rank the vectors' best N again, as `search` can"
    )
    parser.add_argument("--seed", type=partial(_whole_number, 0, 2**63 - 1), default=0, help="of every draw")


def _whole_number(least: int, most: int, text: str | int) -> int:
    if not str(text).isdecimal() or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
    return int(text)
