"""Turn photographs or ready-made region features, with or without captions, into shards."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from jsonargparse import Namespace
from tqdm import tqdm

from pretrain.allocator import keep_freed_memory
from pretrain.commandline import Parser, positive_int, print_result
from pretrain.corpora.coco import read_coco_captions
from pretrain.corpora.records import Record, records_of_folder
from pretrain.errors import InputError
from pretrain.files import read_text
from pretrain.regions.catalog import EXTRACTORS, build_extractor
from pretrain.regions.tsv import FeatureTable
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards import sources
from pretrain.shards.writer import IMAGES_PER_SHARD, check_destination, write_shards

_EXTRACTOR_SETTINGS = ("weights", "image_size", "min_boxes", "max_boxes")
_IMPORT_SETTINGS = ("features_name", "class_names", "attribute_names")

_Source = tuple[ExtractorInfo, Iterator[tuple[Record, Regions]], int | None]


def _parser(program: str) -> Parser:
    parser = Parser(program, __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--images", type=Path, metavar="DIR", help="a folder of photographs")
    source.add_argument("--features", type=Path, metavar="PATH", help="a bottom-up TSV, or a folder of them")
    parser.add_argument("--captions", type=Path, metavar="FILE", help="COCO's layout; leave out for VQA only")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--corpus", metavar="NAME", help="the corpus's name; by default that of --out")
    parser.add_argument("--images_per_shard", type=positive_int, default=IMAGES_PER_SHARD, metavar="N")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")

    images = parser.add_argument_group("with --images")
    images.add_argument(
        "--extractor", choices=list(EXTRACTORS), help="detr by default; grid is cheap on a CPU"
    )
    images.add_argument("--weights", help="other weights for it, by hub name or folder")
    images.add_argument("--image_size", type=positive_int, help="the short side: detr 800, grid 224")
    images.add_argument("--min_boxes", type=positive_int, help="for detr; 10 by default")
    images.add_argument("--max_boxes", type=positive_int, help="for detr; 36 by default")
    features = parser.add_argument_group("with --features")
    features.add_argument("--features_name", metavar="NAME", help="the detector; bottom-up by default")
    features.add_argument(
        "--class_names", type=Path, metavar="FILE", help="one a line, without the background"
    )
    features.add_argument("--attribute_names", type=Path, metavar="FILE", help="likewise")
    return parser


def main(program: str, arguments: list[str]) -> None:
    parser = _parser(program)
    options = parser.parse_args(arguments)
    for name in _IMPORT_SETTINGS if options.images else ("extractor", *_EXTRACTOR_SETTINGS):
        if getattr(options, name) is not None:
            parser.error(f"--{name} does not go with {'--images' if options.images else '--features'}")
    check_destination(options.out)
    records = read_coco_captions(options.captions) if options.captions else None
    if records == []:
        raise InputError(f"{options.captions}: lists no images")

    skipped: Counter[str] = Counter()
    extractor, images, expected = (_extracted if options.images else _imported)(options, records, skipped)
    manifest = write_shards(
        options.out,
        tqdm(sources.with_graphs(images, skipped), total=expected, unit="image", disable=None),
        corpus=options.corpus or options.out.resolve().name,
        extractor=extractor,
        skipped=skipped,
        images_per_shard=options.images_per_shard,
    )
    print_result({**manifest.counts, "skipped": manifest.skipped}, options.json)


def _extracted(options: Namespace, records: list[Record] | None, skipped: Counter[str]) -> _Source:
    folder = options.images
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder of images")
    records = sources.present_in_folder(records or records_of_folder(folder), folder, skipped)
    settings = {name: value for name in _EXTRACTOR_SETTINGS if (value := getattr(options, name))}
    if options.weights and Path(options.weights).is_dir():
        settings["weights"] = str(Path(options.weights).resolve())  # `ask` may run from anywhere
    keep_freed_memory()
    extractor = build_extractor(options.extractor or "detr", settings)
    return extractor.info, sources.from_images(records, folder, extractor, skipped), len(records)


def _imported(options: Namespace, records: list[Record] | None, skipped: Counter[str]) -> _Source:
    names = [
        read_text(path).strip().splitlines() if path else []
        for path in (options.class_names, options.attribute_names)
    ]
    table = FeatureTable(options.features, options.features_name or "bottom-up", *names)
    return table.info, sources.from_features(records, table, skipped), len(records) if records else None
