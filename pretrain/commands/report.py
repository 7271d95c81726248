"""Write one HTML file about runs, finished or not: curves, figures, and examples with the model's guesses."""

from pathlib import Path

from pretrain.common.commandline import Parser
from pretrain.shards.storage.location import location_argument

_MOST_EXAMPLES = 200


def main(program: str, arguments: list[str]) -> None:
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

    from pretrain.report.examples import Gallery
    from pretrain.report.page import check_destination, write_page
    from pretrain.report.runs import read_runs
    from pretrain.sharding.images import image_files_at

    check_destination(options.out)
    image_files = image_files_at(options.images, options.webdataset)
    runs = read_runs(options.runs)
    write_page(options.out, runs, Gallery(runs, image_files, options))
    print(options.out)
