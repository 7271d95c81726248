"""The cost of ten times the rows: for exclusion with equal base names, and for Parquet with images."""

import io
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.support.measuring import cpu_seconds_of, run_module, spread
from pretrain.common.commandline import Parser, positive_int, print_result

GROWTH = 10


def _exclusion(folder: Path, rows: int, repeats: int) -> dict[str, Any]:
    """Frames that are all called 0001.jpg, of which a list names a fifth. The two sizes take turns."""
    from benchmarks.support.fixtures import make_shards
    from pretrain.corpora.records import Record
    from pretrain.shards.exclusion import excluded_images

    works = []
    for count in (rows, GROWTH * rows):
        records = [Record.named(f"video{number}/0001.jpg", [], "") for number in range(count)]
        shards = make_shards(folder / str(count), [[]] * count, records=records, images_per_shard=rows)
        (listed := folder / f"{count}.txt").write_text("\n".join(record.file for record in records[::5]))
        works.append(partial(excluded_images, shards, [listed]))
        if len(works[-1]()) != len(records[::5]):
            raise RuntimeError("the list did not drop its own images")
    small, large = zip(*([cpu_seconds_of(work) for work in works] for _ in range(repeats)), strict=True)
    return {
        "cpu_seconds": spread(small),
        "tenfold_cpu_seconds": spread(large),
        "time_growth": spread([tenfold / usual for usual, tenfold in zip(small, large, strict=True)]),
    }


def _write_parquet(path: Path, rows: int) -> None:
    """As the hub stores it, but in one row group, which is the hardest to read in little memory."""
    import numpy as np
    import pyarrow.parquet
    from PIL import Image

    def images() -> Iterator[dict[str, Any]]:
        rng = np.random.default_rng(0)
        for number in range(rows):
            noise = Image.fromarray(rng.integers(256, size=(256, 256, 3), dtype=np.uint8))
            noise.save(content := io.BytesIO(), "JPEG")
            yield {"bytes": content.getvalue(), "path": f"{number}.jpg"}

    table = pyarrow.table({"image": list(images()), "caption": ["a dog on a sofa"] * rows})
    pyarrow.parquet.write_table(table, path, write_batch_size=100)


def _shard(path: Path, rows: int) -> dict[str, float]:
    """The whole command, with the cheapest extraction, so that reading shows."""
    flags = ["--extractor=grid", "--image_size=32", "--images_per_shard=500", "--workers=1", "--json"]
    output, cost = run_module("pretrain", "shard", "--parquet", path, "--out", path.with_suffix(""), *flags)
    if json.loads(output)["captions"] != rows:
        raise RuntimeError("the command did not write every sample")
    return {"rows": rows, "file_megabytes": round(path.stat().st_size / 1e6), **cost}


def _parquet(folder: Path, rows: int) -> dict[str, Any]:
    files = {folder / f"{count}.parquet": count for count in (rows, GROWTH * rows)}
    with ProcessPoolExecutor(1) as pool:  # apart, as a child's peak memory starts from its parent's
        list(pool.map(_write_parquet, files, files.values()))
    usual, tenfold = map(_shard, files, files.values())
    return {
        "usual": usual,
        "tenfold": tenfold,
        "time_growth": round(tenfold["cpu_seconds"] / usual["cpu_seconds"], 2),
        "memory_growth": round(tenfold["peak_megabytes"] / usual["peak_megabytes"], 2),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.growth", __doc__)
    parser.add_argument("--images", type=positive_int, default=1000, help="in the smaller Parquet file")
    parser.add_argument("--frames", type=positive_int, default=2000, help="in the smaller set of shards")
    parser.add_argument("--repeats", type=positive_int, default=7, help="of the exclusion")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        result = {"parquet": _parquet(Path(name), options.images)}
        result["exclusion"] = _exclusion(Path(name), options.frames, options.repeats)
    print_result(result, options.json)


if __name__ == "__main__":
    main()
