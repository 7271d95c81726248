"""Measure sgparse: its speed beside SceneGraphParser's, its start, its memory and its weights."""

import logging
import os
import string
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import sgparse
from benchmarks.support.measuring import run_module, spread
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.layouts.published import read_coco
from sgparse.workers import one_thread

GROWTH = 10
_SAMPLE = Path(__file__).resolve().parents[2] / "shared" / "data" / "coco" / "captions_val.json"

Side = Callable[[list[str]], object]


def start(caption: str, rounds: int) -> dict[str, Any]:
    """From starting the command to its exit, with one answer in between."""
    costs = [run_module("sgparse", "--", caption)[1] for _ in range(rounds)]
    wall, cpu = (spread([cost[clock] for cost in costs]) for clock in ("wall_seconds", "cpu_seconds"))
    return {"first_answer_seconds": wall["median"], "start_wall_seconds": wall, "start_cpu_seconds": cpu}


def memory(captions: list[str], count: int) -> dict[str, Any]:
    """The whole command. Each caption ends in a new word, so that a cache without a limit would show."""
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for total in (count, GROWTH * count):
            words = islice(map("".join, product(string.ascii_lowercase, repeat=6)), total)
            with (path := Path(folder) / "captions.txt").open("w", encoding="utf-8") as file:
                file.writelines(f"{text} {word}\n" for word, text in zip(words, cycle(captions)))
            peaks[total] = run_module("sgparse", f"--input={path}", f"--output={os.devnull}")[1][
                "peak_megabytes"
            ]
    return {
        "peak_megabytes": max(peaks.values()),
        "peak_megabytes_by_captions": peaks,
        "memory_growth": round(peaks[GROWTH * count] / peaks[count], 3),
    }


def weights() -> dict[str, Any]:
    files = Path(sgparse.__file__).parent.glob("*.npz")
    return {"weights_megabytes": round(sum(path.stat().st_size for path in files) / 1e6, 2)}


def _sides() -> dict[str, Side]:
    sides: dict[str, Side] = {
        "ours": lambda texts: list(sgparse.parse_many(texts)),
        "fast": lambda texts: list(sgparse.parse_many(texts, fast=True)),
    }
    if find_spec("sng_parser"):
        import sng_parser

        sides["peer"] = lambda texts: list(map(sng_parser.parse, texts))  # it has no call for many
    else:
        logging.warning("to compare, install SceneGraphParser and spaCy's en_core_web_sm")
    return sides


@one_thread()
def speed(captions: list[str], rounds: int, per_round: int) -> dict[str, Any]:
    """The parsers take turns on the same captions, after a round that warms them up."""
    sides, texts = _sides(), cycle(captions)
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side(captions[-20:])
    for _ in range(rounds):
        some = list(islice(texts, per_round))
        for name, side in sides.items():
            before = time.process_time()
            side(some)
            rates[name].append(per_round / (time.process_time() - before))
    result: dict[str, Any] = {
        "speedup_over_scene_graph_parser": None,
        "captions_per_cpu_second": spread(rates["ours"]),
        "fast_captions_per_cpu_second": spread(rates["fast"]),
    }
    if "peer" in rates:
        ratios, result["fast_speedup_per_round"] = (
            spread([own / peer for own, peer in zip(rates[name], rates["peer"], strict=True)])
            for name in ("ours", "fast")
        )
        result["speedup_over_scene_graph_parser"], result["speedup_per_round"] = ratios["median"], ratios
        result["scene_graph_parser_captions_per_cpu_second"] = spread(rates["peer"])
    return result | {"rounds": rounds, "captions_per_round": per_round}


def main() -> None:
    parser = Parser("python -m benchmarks.parse", __doc__)
    parser.add_argument("--captions", type=Path, default=_SAMPLE, metavar="FILE", help="in COCO's layout")
    parser.add_argument("--rounds", type=positive_int, default=5)
    parser.add_argument("--per_round", type=positive_int, default=500, metavar="N", help="captions")
    parser.add_argument(
        "--growth", type=positive_int, default=5000, metavar="N", help=f"memory for N and {GROWTH} N captions"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    records = read_coco(CaptionFile(options.captions))
    captions = [" ".join(text.split()) for record in records for text in record.captions]

    # The commands go first, while this process is small.
    costs = start(captions[0], options.rounds) | memory(captions, options.growth) | weights()
    result = speed(captions, options.rounds, options.per_round) | costs
    print_result(result | {"parser_version": sgparse.PARSER_VERSION}, options.json)


if __name__ == "__main__":
    main()
