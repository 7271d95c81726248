"""Write one HTML file about runs, finished or not: curves, figures, and examples with the model's guesses."""

import logging
from pathlib import Path

from jsonargparse import Namespace

from pretrain.common.commandline import Parser
from pretrain.shards.storage.location import location_argument

log = logging.getLogger(__name__)

_MOST_EXAMPLES = 200


def main(program: str, arguments: list[str]) -> None:
    options = _read_options(program, arguments)

    from pretrain.report.gallery import Gallery, gallery_of, phrases_of
    from pretrain.report.page import check_destination, write_page
    from pretrain.report.runs import read_runs
    from pretrain.sharding.images import image_files_at

    check_destination(options.out)
    image_files = image_files_at(options.images, options.webdataset)
    runs = read_runs(options.runs)
    gallery = Gallery()
    if (pretrained := [run for run in runs if run.kind == "Pretraining"]) and options.examples:
        gallery = gallery_of(
            pretrained, options.shards, image_files, options.examples, options.allow_other_extractor
        )
    gallery.phrases = phrases_of(runs, image_files, options.examples)
    if options.examples and (options.shards or image_files) and not (pretrained or gallery.phrases):
        log.warning("no examples: only pretraining runs, and grounding runs with a validation, have them")
    write_page(options.out, runs, gallery)
    print(options.out)


def _read_options(program: str, arguments: list[str]) -> Namespace:
    parser = Parser(program, __doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="runs of any task")
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE", help="the page")
    examples = parser.add_argument_group("examples, for pretraining and grounding runs")
    examples.add_argument("--examples", type=int, default=8, metavar="N", help="0 for none")
    examples.add_argument(
        "--shards",
        type=location_argument,
        nargs="+",
        help="where they come from; by default the first run's validation shards, or else its training ones",
    )
    examples.add_argument("--images", type=Path, metavar="DIR", help="some or all of the images")
    examples.add_argument("--webdataset", "--parquet", nargs="+", metavar="FILES", help="or tars or Parquet")
    examples.add_argument(
        "--allow_other_extractor", action="store_true", help="accept shards that a model was not made for"
    )
    options = parser.parse_args(arguments)
    if options.images and options.webdataset:
        parser.error("give --images or --webdataset, not both")
    if not 0 <= options.examples <= _MOST_EXAMPLES:
        parser.error(f"--examples must be from 0 to {_MOST_EXAMPLES}")
    return options
