"""Turn images, ready-made region features or older shards, with or without captions, into shards."""

import argparse
import json
import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from pretrain.commands.flags import cosine
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.environment import Launch, keep_freed_memory
from pretrain.common.errors import CommandError, InputError
from pretrain.corpora.layouts.caption_file import CaptionFile, check_image_name
from pretrain.corpora.layouts.catalog import LAYOUTS, read_captions
from pretrain.corpora.layouts.coco_boxes import read_boxes
from pretrain.corpora.records import MAX_DAMAGED_SHARE, ReadStats
from pretrain.corpora.rows import TableOptions, add_table_flags
from pretrain.corpora.text import codec_of
from pretrain.model.metadata import read_metadata
from pretrain.regions.catalog import (
    EXTRACTORS,
    NAME_SETTINGS,
    build_extractor,
    check_can_extract,
    extractor_of_model,
)
from pretrain.regions.importers import read_names
from pretrain.sharding.features import FeatureFiles
from pretrain.sharding.finished import FinishedShards
from pretrain.sharding.images import ExtractorSource, image_files_at
from pretrain.sharding.job import ShardingJob
from pretrain.sharding.sources import File, Source, expand, label_of
from pretrain.sharding.workspace import Part, Workspace, open_workspace
from pretrain.shards.storage.bucket import local_copies
from pretrain.shards.storage.location import location_argument
from pretrain.shards.writer import IMAGES_PER_SHARD
from sgparse.workers import Workers

if TYPE_CHECKING:
    from pretrain.regions.extractor import Extractor

_EXTRACTOR_SETTINGS = ("weights", "image_size", "min_boxes", "max_boxes")


def _share(text: str | float) -> float:
    if not re.fullmatch(r"0?\.\d+|[01](\.0*)?|\de-\d+", str(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1")
    return float(text)


def _parser(program: str) -> Parser:
    parser = Parser(program, __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, metavar="DIR", help="a folder of images, at any depth")
    source.add_argument(
        "--webdataset",
        "--parquet",
        nargs="+",
        metavar="FILES",
        help="tars, such as 'cc3m/{00000..00331}.tar', or Parquet files with the images inside; or URLs",
    )
    source.add_argument(
        "--features", nargs="+", metavar="PATH", help="bottom-up TSVs or npz files, or their folder"
    )
    source.add_argument(
        "--shards",
        type=location_argument,
        metavar="DIR",
        help="finished shards: keep the regions, parse the captions again",
    )
    parser.add_argument(
        "--captions", type=location_argument, nargs="+", metavar="FILE", help="in any known layout; or URLs"
    )
    add_table_flags(parser, "image", "caption")
    parser.add_argument(
        "--split",
        nargs="+",
        metavar="NAME",
        help="or `all`; of a captioned corpus, by default those for training",
    )
    parser.add_argument(
        "--out", type=location_argument, required=True, metavar="DIR", help="new or to resume; may be s3://"
    )
    parser.add_argument(
        "--corpus", metavar="NAME", help="the corpus's name; by default that of --shards or --out"
    )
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
        help="of the input that may be missing or unreadable; of downloads, at least half may be missing",
    )
    parser.add_argument(
        "--max_identical",
        type=positive_int,
        metavar="N",
        help="leave out each image that has more than N copies; by default downloads with more than 3",
    )
    parser.add_argument(
        "--min_similarity",
        type=cosine,
        metavar="COSINE",
        help="with siglip's vectors, leave out captions less like their image; `inspect` suggests a value",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")

    captions = parser.add_argument_group("with --captions")
    captions.add_argument("--format", choices=list(LAYOUTS), help="by default told from the file")
    captions.add_argument(
        "--image_name", metavar="RULE", help="how a URL's download is named: '{row0}_{crc32}'"
    )
    images = parser.add_argument_group("with --images or --webdataset")
    images.add_argument("--like", type=Path, metavar="MODEL", help="extract as for this model's training")
    images.add_argument(
        "--boxes",
        type=Path,
        metavar="PATH",
        help="in place of detection: COCO's instances.json, MAttNet's detections, or VCR's folder",
    )
    images.add_argument(
        "--extractor",
        metavar="NAME",
        help=f"{', '.join(EXTRACTORS)} or a plug-in's; detr by default, and dino and grid are cheap on a CPU",
    )
    images.add_argument("--extractor_setting", nargs="+", metavar="KEY=VALUE", help="its other settings")
    images.add_argument("--weights", help="other weights for it, by hub name, folder or file")
    images.add_argument(
        "--image_size", type=positive_int, help="the short side: detr 800, bottom-up 600, grid 224, dino 168"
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
    has_images = options.images or options.webdataset
    parquet = options.webdataset or (options.images and options.images.is_file())
    for names, is_allowed, rule in (
        (("format", "image_name"), options.captions, "goes only with --captions"),
        (
            ("like", "boxes", "extractor", "extractor_setting", "image_size", "min_boxes", "max_boxes"),
            has_images,
            "goes only with --images or --webdataset",
        ),
        (("weights",), not options.features, "goes only with --images, --webdataset or --shards"),
        (
            ("image_column", "caption_column"),
            options.captions or parquet,
            "goes only with --captions or Parquet",
        ),
        (("split",), options.captions or not options.shards, "with --shards goes only with --captions"),
        (("features_name",), options.features, "goes only with --features"),
        (NAME_SETTINGS, not options.shards, "does not go with --shards"),
        (("extractor", "image_size", *NAME_SETTINGS), not options.like, "is set by --like"),
        (("min_boxes", "max_boxes"), not options.boxes, "does not go with --boxes, which are all kept"),
    ):
        if not is_allowed and (given := [name for name in names if options[name] is not None]):
            parser.error(f"--{given[0]} {rule}")
    part = re.fullmatch(r"(\d{1,6})/(\d{1,6})", options.part)
    if not part or not 1 <= int(part[1]) <= int(part[2]):
        parser.error(f"--part {options.part} is not one of 1/N to N/N")
    codec_of(options.encoding)
    if options.image_name:
        check_image_name(options.image_name)
    return options, Part(int(part[1]), int(part[2]))


def _caption_files(options: Namespace) -> list[File]:
    """Find the files of --captions, in the order given. Parquet files that also hold the images are none."""
    files = list(dict.fromkeys(file for given in options.captions or [] for file in expand([given])))
    if files and options.webdataset and not (options.format or options.image_name):
        return [] if _identities(files) == _identities(expand(options.webdataset)) else files
    return files


def _identities(files: Sequence[File]) -> set[object]:
    return {file.resolve() if isinstance(file, Path) else str(file) for file in files}


def main(program: str, arguments: list[str]) -> None:
    options, part = _read_options(program, arguments)
    launch = Launch.from_environment(meeting=False)  # each process writes a part of its own
    if launch.rank:  # it must still name the images that it skips
        logging.getLogger("pretrain").setLevel(logging.WARNING)
    own_part = Part((part.number - 1) * launch.count + launch.rank + 1, part.total * launch.count)
    with (
        open_workspace(options.out, own_part) as workspace,
        # Their readers go through them several times, so those at URLs are downloaded.
        local_copies(_caption_files(options)) as options.captions,
        local_copies(expand(options.features or [], (".tsv", ".npz"))) as features,
        Workers(options.workers or launch.cores()) as workers,
    ):
        summary = _write(options, features, workspace, workers)
    # If one launcher runs all the parts, the last to finish speaks for them.
    if "missing_parts" not in summary or part.total > 1:
        print_result(summary, options.json)


def _write(
    options: Namespace, features: list[Path], workspace: Workspace, workers: Workers
) -> dict[str, Any]:
    stats, columns = ReadStats(options.max_damaged), TableOptions.of(options).chosen
    caption_file = partial(CaptionFile, encoding=options.encoding, image_name=options.image_name or "")
    files = [caption_file(path, columns=columns, stats=stats) for path in options.captions]
    records = read_captions(files, options.format) if files else None
    boxes = read_boxes(options.boxes, options.encoding) if options.boxes else None
    source = _source(options, features)
    corpus = options.corpus or (
        source.corpus if isinstance(source, FinishedShards) else Path(str(workspace)).resolve().name
    )
    splits = [name for names in options.split or [] for name in re.split("[,+]", names)]
    settings = options.images_per_shard, boxes, options.max_identical, options.min_similarity, splits
    try:
        return ShardingJob(source, workspace, workers, stats, corpus, *settings).run(records)
    except BrokenExecutor as error:
        raise CommandError(
            "a worker was killed, perhaps for lack of memory; run again to resume, with fewer --workers"
        ) from error


def _source(options: Namespace, features: list[Path]) -> Source:
    if options.shards:
        return FinishedShards(options.shards, options.weights)
    own_captions = None if options.captions else TableOptions.of(options)
    if images := image_files_at(options.images, options.webdataset, own_captions):
        return ExtractorSource(images, _builder(options))
    names = [read_names(options[name]) if options[name] else [] for name in NAME_SETTINGS]
    return FeatureFiles(label_of(options.features), features, options.features_name or "bottom-up", *names)


def _builder(options: Namespace) -> Callable[[], "Extractor"]:
    settings = {name: options[name] for name in (*_EXTRACTOR_SETTINGS, *NAME_SETTINGS) if options[name]}
    for setting in options.extractor_setting or []:
        key, _, value = setting.partition("=")
        if not (key and value) or key in settings:
            raise InputError(f"--extractor_setting {setting}: expected KEY=VALUE, and each key once")
        settings[key] = value
        with suppress(ValueError):  # a number, true, false or a list
            settings[key] = json.loads(value)
    if (weights := Path(str(settings.get("weights")))).exists() and "weights" in settings:
        settings["weights"] = str(weights.resolve())  # `ask` may run from anywhere
    keep_freed_memory()
    if not options.like:
        return partial(build_extractor, options.extractor or "detr", settings)
    info = read_metadata(options.like).extractor
    check_can_extract(options.like, info, with_boxes=bool(options.boxes))
    return partial(extractor_of_model, options.like, info, settings)
