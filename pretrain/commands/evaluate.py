"""Measure a pretrained model on shards: its losses, matching, the cloze test and retrieval, or else foils."""

import json
from pathlib import Path
from typing import Any

from pretrain.commands.flags import add_model_and_shards, add_pool_flags
from pretrain.common.commandline import Parser, print_result
from sgparse.safe_text import printable

_FOIL_SCORERS = {
    "foils": "the matching head",
    "vectors_foils": "the vectors",
    "encoder_foils": "the encoder alone",
}


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    add_pool_flags(parser, default=200, fewest=0)
    parser.add_argument(
        "--foils",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="score only these files or folders of SugarCrepe, SugarCrepe++ or VALSE",
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)

    from pretrain.engine.run.results import record_evaluation
    from pretrain.evaluation.measures import measure_foils, measure_pretraining
    from pretrain.inference.loop import running
    from pretrain.shards.reader import Shards

    shards = Shards(options.shards, allow_other_extractor=options.allow_other_extractor)
    with running(precision=options.precision) as ranks:
        exact = (measure_foils if options.foils else measure_pretraining)(shards, ranks, options)
        if not ranks.is_main:
            return
        metrics = json.loads(json.dumps(exact), parse_float=_rounded)
        if options.foils and not options.json:
            for key, scorer in _FOIL_SCORERS.items():
                if key in metrics:
                    print(f"By {scorer}")
                    _print_foils(metrics[key])
            print_result({key: metrics[key] for key in metrics if key not in _FOIL_SCORERS}, as_json=False)
        else:
            print_result(metrics, options.json)
        unused = {"retrieval_images": 0} if options.foils else {}
        record_evaluation(options.model, vars(options) | unused, metrics)


def _rounded(number: str) -> float:
    """Round to four places, or a tiny chance level to two digits."""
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
