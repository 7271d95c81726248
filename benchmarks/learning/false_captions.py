"""How well `shard --min_similarity` tells false captions from true ones.

`inspect` suggests the threshold on one set of siglip shards. `shard` then applies it to another: once with
that set's own captions, and once with each caption moved to a random other image.
"""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from pretrain.cli import main as vil_pretrain
from pretrain.common.commandline import print_result
from pretrain.inference.outputs import write_table
from pretrain.shards.reader import Shards


def result_of(*arguments: object) -> dict[str, Any]:
    with redirect_stdout(io.StringIO()) as output:
        if status := vil_pretrain([*map(str, arguments), "--json"]):
            raise SystemExit(status)
    return json.loads(output.getvalue())


def write_shuffled(path: Path, shards: Shards) -> None:
    captions, names = range(shards.caption_count), [record.name for record in shards.records()]
    shifts = np.random.default_rng(0).integers(1, len(names), len(captions))
    others = (np.array(shards.images_of(captions)) + shifts) % len(names)
    texts = (graph["text"] for graph in shards.graphs_of(captions))
    write_table(
        path, ["image", "caption"], ((names[image], text) for image, text in zip(others, texts, strict=True))
    )


def measure(val: Path, test: Path, folder: Path) -> dict[str, float]:
    threshold, shards = result_of("inspect", val)["min_similarity"], Shards([test])
    write_shuffled(folder / "shuffled.csv", shards)
    figures = {"min_similarity": threshold, "pairs": shards.caption_count}
    for kind, flags in [("true", []), ("shuffled", ["--captions", folder / "shuffled.csv"])]:
        command = ["shard", "--shards", test, f"--min_similarity={threshold}", "--workers=1", *flags]
        kept = result_of(*command, "--out", folder / kind)["captions"]
        figures[f"{kind}_pairs_kept"] = round(kept / shards.caption_count, 4)
    return figures


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("val", type=Path, help="the shards that give the threshold")
    parser.add_argument("test", type=Path, help="the shards that give the figures")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        print_result(measure(options.val, options.test, Path(folder)), options.json)


if __name__ == "__main__":
    main()
