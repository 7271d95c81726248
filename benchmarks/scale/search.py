"""One query over a large index, once the model is loaded: its CPU time and its memory, on one thread.

The index holds random vectors, among which the query's own is hidden, and is in the page cache.
"""

import argparse
import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.support.measuring import cpu_seconds_of, spread
from pretrain.common.commandline import print_result
from pretrain.engine.ranks import Ranks
from pretrain.inference.index import KEY, VECTORS_FILE, Index
from pretrain.inference.search import ImageVectors
from pretrain.model.embedder import Siglip

SENTENCE = "a dog on a beach"
_ROWS_WRITTEN_TOGETHER = 20_000


def name_of(row: int) -> str:
    return f"photos/{row // 1000:04d}/IMG_{row:08d}.jpg"


def write_index(folder: Path, model: Siglip, images: int, hidden: np.ndarray) -> None:
    """Write an index whose last row is `hidden`."""
    folder.mkdir(exist_ok=True)
    index = Index.open_or_create(folder, model)
    for start in range(0, images, _ROWS_WRITTEN_TOGETHER):
        rows = range(start, min(start + _ROWS_WRITTEN_TOGETHER, images))
        vectors = F.normalize(torch.rand(len(rows), model.vector_width) - 0.5).half().numpy()
        if rows.stop == images:
            vectors[-1] = hidden
        index.append(list(map(name_of, rows)), np.zeros(len(rows), KEY), vectors)
    index.manifest.finished_once = True
    index.commit()


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def measure(folder: Path, model: Siglip, images: int, rounds: int) -> dict[str, object]:
    hidden = model.embed_texts(SENTENCE)
    # In a child, so that the queries cannot reuse memory that writing has left to this process.
    writer = multiprocessing.get_context("fork").Process(
        target=write_index, args=(folder, model, images, hidden)
    )
    writer.start()
    writer.join()

    def query() -> None:
        (index := Index.open_finished(folder)).check_model(model)
        vectors = ImageVectors(model, index, Ranks.alone(), batch_size=1)
        [hits] = vectors.nearest(torch.from_numpy(model.embed_texts([SENTENCE])), top=10)
        assert hits[0].name == name_of(images - 1)

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, mapped = megabytes("VmRSS"), (folder / VECTORS_FILE).stat().st_size / 1e6
    return {
        "images": images,
        "cpu_seconds": spread([cpu_seconds_of(query) for _ in range(rounds)]),
        "mapped_megabytes": round(mapped),
        "megabytes_beyond_model_and_mapped_file": round(megabytes("VmHWM") - before - mapped),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--weights", help="of the dual encoder; SigLIP's by default")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        model = Siglip.from_pretrained(options.weights)
        print_result(measure(Path(folder), model, options.images, options.rounds), options.json)


if __name__ == "__main__":
    main()
