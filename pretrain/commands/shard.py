"""Turn photographs or ready-made region features, with or without captions, into shards."""

import argparse
import re
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from pretrain.allocator import keep_freed_memory
from pretrain.commandline import Parser, positive_int, print_result
from pretrain.corpora.account import MAX_DAMAGED_SHARE, Account
from pretrain.corpora.caption_file import CaptionFile, check_image_name
from pretrain.corpora.layouts import LAYOUTS, read_captions
from pretrain.corpora.records import Record
from pretrain.corpora.text import codec_of
from pretrain.errors import CommandError
from pretrain.files import read_text
from pretrain.regions.catalog import EXTRACTORS, build_extractor
from pretrain.shards.features import Features
from pretrain.shards.format import Manifest
from pretrain.shards.job import ShardingJob, Unmerged
from pretrain.shards.photographs import ImageFolder, Webdataset
from pretrain.shards.sources import Source
from pretrain.shards.workers import Workers, usable_cores
from pretrain.shards.workspace import Part, Workspace
from pretrain.shards.writer import IMAGES_PER_SHARD

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor


_CAPTION_SETTINGS = ("format", "split", "image_name", "image_column", "caption_column")
_EXTRACTOR_SETTINGS = ("weights", "image_size", "min_boxes", "max_boxes")
_NAME_FILES = ("class_names", "attribute_names")


def _share(text: str | float) -> float:
    if not re.fullmatch(r"0?\.\d+|[01](\.0*)?|\de-\d+", str(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1")
    return float(text)


def _parser(program: str) -> Parser:
    parser = Parser(program, __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, metavar="DIR", help="a folder of photographs, at any depth")
    source.add_argument("--webdataset", nargs="+", metavar="TARS", help="such as 'cc3m/{00000..00331}.tar'")
    source.add_argument(
        "--features", nargs="+", metavar="PATH", help="bottom-up TSVs or npz files, or their folder"
    )
    parser.add_argument("--captions", type=Path, nargs="+", metavar="FILE", help="in any known layout")
    parser.add_argument(
        "--encoding", default="utf-8", metavar="NAME", help="of the captions; UTF-8 by default"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="new, empty or to be resumed")
    parser.add_argument("--corpus", metavar="NAME", help="the corpus's name; by default that of --out")
    parser.add_argument("--images_per_shard", type=positive_int, default=IMAGES_PER_SHARD, metavar="N")
    parser.add_argument(
        "--part", default="1/1", metavar="K/N", help="one of N jobs with the same --out, from 1"
    )
    parser.add_argument("--workers", type=positive_int, metavar="N", help="by default one per core")
    parser.add_argument(
        "--max_damaged",
        type=_share,
        default=MAX_DAMAGED_SHARE,
        metavar="SHARE",
        help="of the input; 0.05 by default",
    )
    parser.add_argument("--json", action="store_true", help="print the account as JSON")

    captions = parser.add_argument_group("with --captions")
    captions.add_argument("--format", choices=list(LAYOUTS), help="by default told from the file")
    captions.add_argument(
        "--split", nargs="+", metavar="NAME", help="for Karpathy's, train and restval by default"
    )
    captions.add_argument(
        "--image_name", metavar="RULE", help="how a URL's download is named: '{row0}_{crc32}'"
    )
    captions.add_argument("--image_column", metavar="NAME", help="in a table")
    captions.add_argument("--caption_column", metavar="NAME", help="in a table")
    images = parser.add_argument_group("with --images or --webdataset")
    images.add_argument(
        "--extractor", choices=list(EXTRACTORS), help="detr by default; grid is cheap on a CPU"
    )
    images.add_argument("--weights", help="other weights for it, by hub name, folder or file")
    images.add_argument(
        "--image_size", type=positive_int, help="the short side: detr 800, bottom-up 600, grid 224"
    )
    images.add_argument("--min_boxes", type=positive_int, help="for a detector; 10 by default")
    images.add_argument("--max_boxes", type=positive_int, help="for a detector; 36 by default")
    features = parser.add_argument_group("with --features")
    features.add_argument("--features_name", metavar="NAME", help="the detector; bottom-up by default")
    names = parser.add_argument_group("with --features or --extractor bottom-up")
    names.add_argument("--class_names", type=Path, metavar="FILE", help="one a line, without the background")
    names.add_argument("--attribute_names", type=Path, metavar="FILE", help="likewise")
    return parser


def _read_options(program: str, arguments: list[str]) -> tuple[Namespace, Part]:
    parser = _parser(program)
    options = parser.parse_args(arguments)
    for names, is_allowed, needed in (
        (_CAPTION_SETTINGS, options.captions, "--captions"),
        (("extractor", *_EXTRACTOR_SETTINGS), not options.features, "--images or --webdataset"),
        (("features_name",), options.features, "--features"),
    ):
        if not is_allowed and (given := [name for name in names if options[name] is not None]):
            parser.error(f"--{given[0]} goes only with {needed}")
    part = re.fullmatch(r"(\d{1,6})/(\d{1,6})", options.part)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        parser.error(f"--part {options.part} is not one of 1/N to N/N")
    codec_of(options.encoding)
    if options.image_name:
        check_image_name(options.image_name)
    return options, Part(int(part[1]), int(part[2]))


def main(program: str, arguments: list[str]) -> None:
    options, part = _read_options(program, arguments)
    workspace, account = Workspace(options.out, part), Account(options.max_damaged)
    records = _records(options, account) if options.captions else None
    corpus = options.corpus or options.out.resolve().name
    with Workers(options.workers or usable_cores()) as workers:
        job = ShardingJob(_source(options), workspace, workers, account, corpus, options.images_per_shard)
        try:
            outcome = job.run(records)
        except sqlite3.OperationalError as error:
            raise CommandError(
                f"the temporary list of the corpus: {error}; set TMPDIR to a larger disk"
            ) from error
    print_result(_report(outcome), options.json)


def _records(options: Namespace, account: Account) -> Iterator[Record]:
    settings: dict[str, Any] = {
        name: options[name] or "" for name in ("image_name", "image_column", "caption_column")
    }
    splits = [name for names in options.split or [] for name in re.split("[,+]", names)]
    files = [
        CaptionFile(path, options.encoding, splits, account=account, **settings)
        for path in dict.fromkeys(options.captions)
    ]
    return read_captions(files, options.format)


def _source(options: Namespace) -> Source:
    if options.images:
        return ImageFolder(options.images, partial(_extractor, options), any_name=bool(options.captions))
    if options.webdataset:
        encoding = None if options.captions else options.encoding
        return Webdataset(options.webdataset, partial(_extractor, options), encoding)
    names = [
        read_text(path).strip().splitlines() if path else []
        for path in (options.class_names, options.attribute_names)
    ]
    return Features(options.features, options.features_name or "bottom-up", *names)


def _extractor(options: Namespace) -> "Extractor":
    settings = {name: options[name] for name in (*_EXTRACTOR_SETTINGS, *_NAME_FILES) if options[name]}
    if options.weights and Path(options.weights).exists():
        settings["weights"] = str(Path(options.weights).resolve())  # `ask` may run from anywhere
    keep_freed_memory()
    return build_extractor(options.extractor or "detr", settings)


def _report(outcome: Manifest | Unmerged) -> dict[str, Any]:
    if isinstance(outcome, Unmerged):
        return {**outcome.counts, "skipped": dict(outcome.skipped), "missing_parts": outcome.missing_parts}
    largest = {group.examples[0]: group.count for group in outcome.most_identical}
    return {
        **outcome.counts,
        "read": outcome.read,
        "skipped": outcome.skipped,
        "identical_images": outcome.identical_images,
        "most_identical": largest,
    }
