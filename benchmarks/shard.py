"""Time `vil-pretrain shard` on generated files: bottom-up rows of real size, then many captions."""

import base64
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.measuring import run_module
from pretrain.common.commandline import Parser, positive_int, print_result

GROWTH = 10

_NOUNS = ["man", "woman", "dog", "cat", "table", "street", "tree", "shirt", "car", "window", "plate", "sign"]
_ADJECTIVES = ["white", "black", "red", "small", "large", "wooden", "old", "green"]
_LINKS = ["on", "near", "behind", "holding", "next to", "sitting on", "in front of"]


def _caption(rng: random.Random, links: int) -> str:
    """Five words with one link, like Visual Genome's phrases; ten with two, like Conceptual Captions."""
    article = "the " * (links > 1)
    tails = (f" {rng.choice(_LINKS)} {article}{rng.choice(_NOUNS)}" for _ in range(links))
    return f"{article}{rng.choice(_ADJECTIVES)} {rng.choice(_NOUNS)}{''.join(tails)}"


def _write_rows(path: Path, images: int, regions: int, width: int) -> None:
    """LXMERT's ten columns."""
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for image in range(images):
            labelled = [rng.integers(400, size=regions), rng.random(regions, np.float32)] * 2
            boxes = 480 * rng.random((regions, 4), np.float32)
            features = rng.standard_exponential((regions, width), np.float32)
            cells = [base64.b64encode(array.tobytes()) for array in (*labelled, boxes, features)]
            file.write(
                b"\t".join([b"%d" % image, b"480", b"640", *cells[:4], b"%d" % regions, *cells[4:]]) + b"\n"
            )


def _write_captions(path: Path, images: int, per_image: int, links: int) -> None:
    """COCO's layout, written as a stream: a child's peak memory starts from its parent's."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        file.write('{"images": [')
        file.writelines(", " * bool(n) + json.dumps({"id": n}) for n in range(images))
        file.write('], "annotations": [')
        for n in range(images * per_image):
            file.write(", " * bool(n) + json.dumps({"image_id": n % images, "caption": _caption(rng, links)}))
        file.write("]}")


def _shard(images: int, per_image: int, links: int, regions: int, width: int, workers: int) -> dict[str, Any]:
    """The whole command, from its start to its exit, with its workers' CPU time."""
    with tempfile.TemporaryDirectory() as name:
        rows, captions, out = (Path(name) / part for part in ("rows.tsv", "captions.json", "shards"))
        _write_rows(rows, images, regions, width)
        flags = [f"--features={rows}", f"--out={out}", f"--workers={workers}", "--json"]
        if per_image:
            _write_captions(captions, images, per_image, links)
            flags.append(f"--captions={captions}")
        output, cost = run_module("pretrain", "shard", *flags)
    account = json.loads(output)
    if (account.get("images"), account.get("captions")) != (images, images * per_image):
        raise RuntimeError("the command did not write every sample")
    return {"images": account["images"], "captions": account["captions"], **cost}


def main() -> None:
    parser = Parser("python -m benchmarks.shard", __doc__)
    parser.add_argument(
        "--rows", type=positive_int, default=2000, help="of 36 x 2048, alone and with a caption each"
    )
    parser.add_argument(
        "--captions", type=positive_int, default=100_000, help="five an image, small features"
    )
    parser.add_argument("--growth", action="store_true", help=f"also {GROWTH} times as many captions")
    parser.add_argument("--workers", type=positive_int, default=1)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    def many_captions(count: int) -> dict[str, Any]:
        return _shard(-(-count // 5), per_image=5, links=1, regions=4, width=16, workers=options.workers)

    rows_alone, rows = (
        _shard(options.rows, per_image, links=2, regions=36, width=2048, workers=options.workers)
        for per_image in (0, 1)
    )
    usual = many_captions(options.captions)
    result = {
        "images_per_cpu_second": round(rows["images"] / rows["cpu_seconds"], 1),
        "images_per_cpu_second_without_captions": round(rows_alone["images"] / rows_alone["cpu_seconds"], 1),
        "captions_per_cpu_second": round(usual["captions"] / usual["cpu_seconds"], 1),
        "workers": options.workers,
        "rows": rows,
        "rows_alone": rows_alone,
        "usual": usual,
    }
    if options.growth:
        result["tenfold"] = tenfold = many_captions(GROWTH * options.captions)
        result["time_growth"] = round(tenfold["cpu_seconds"] / usual["cpu_seconds"], 2)
    print_result(result, options.json)


if __name__ == "__main__":
    main()
