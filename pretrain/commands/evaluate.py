"""Measure a pretrained model on shards: its losses, matching, the cloze test and retrieval, or else foils."""

import json
from pathlib import Path
from typing import Any

from pretrain.commands.shared import add_model_and_shards
from pretrain.common.commandline import Parser, positive_int, print_result
from sgparse.safe_text import printable

_LARGEST_POOL = 5000  # COCO's largest test; its scores take 500 MB


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    parser.add_argument(
        "--retrieval_images",
        type=int,
        default=200,
        metavar="N",
        help="the pool: 1000 in the paper, 0 for none. Without vectors, the cost grows with its square",
    )
    parser.add_argument(
        "--retrieval_pools", type=positive_int, metavar="N", help="average over up to N disjoint pools"
    )
    parser.add_argument(
        "--rerank", type=positive_int, metavar="N", help="rank the vectors' best N again, as `search` can"
    )
    parser.add_argument(
        "--foils",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="score only these files or folders of SugarCrepe, SugarCrepe++ or VALSE",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the masks, the other images and the pool")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if not 0 <= options.retrieval_images <= _LARGEST_POOL:
        parser.error(f"--retrieval_images must be from 0 to {_LARGEST_POOL}")
    if not 0 <= options.seed < 2**63:
        parser.error("--seed must be from 0 to 2**63 - 1")

    from pretrain.engine.run.evaluations import record_evaluation
    from pretrain.evaluation.measures import measure_foils, measure_pretraining
    from pretrain.inference.loop import running
    from pretrain.shards.reader import Shards

    shards = Shards(options.shards, allow_other_extractor=options.allow_other_extractor)
    with running(precision=options.precision) as ranks:
        exact = (measure_foils if options.foils else measure_pretraining)(shards, ranks, options)
        if not ranks.is_main:
            return
        figures = json.loads(json.dumps(exact), parse_float=_rounded)
        if options.foils and not options.json:
            _print_foils(figures["foils"])
            print_result({key: value for key, value in figures.items() if key != "foils"}, as_json=False)
        else:
            print_result(figures, options.json)
        unused = {"retrieval_images": 0} if options.foils else {}
        record_evaluation(options.model, vars(options) | unused, figures)


def _rounded(number: str) -> float:
    """Round to four places, but a tiny chance level keeps two digits."""
    return round(float(number), 4) if float(number) > 1e-3 else float(f"{float(number):.2g}")


def _print_foils(benchmarks: dict[str, dict[str, Any]]) -> None:
    def shown(share: float, interval: list[float]) -> str:
        return f"{share:6.1%} ({interval[0]:.1%} to {interval[1]:.1%})".ljust(28)

    for benchmark, categories in benchmarks.items():
        print(f"{benchmark:<26}items  chance  {'accuracy (95% interval)':<28}with shuffled images")
        for name, own in categories.items():
            both = (shown(own[f"accuracy{suffix}"], own[f"interval{suffix}"]) for suffix in ("", "_shuffled"))
            start = f"  {printable(name):<22}{own['items']:>7,}  {own['accuracy_chance']:6.1%}  "
            print(start + "".join(both).rstrip())
