"""Measure retrieval's search for neighbours: how its time grows, and how many true neighbours it finds."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.support.measuring import cpu_seconds_of
from finetune.retrieval.neighbours import mean_features, nearest
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.shards.reader import Shards

GROWTH, NEIGHBOURS, QUERIES = 10, 100, 300
_SUBJECTS, _FACTORS = 80, 64


def generated_features(images: int, width: int) -> NDArray[np.float32]:
    """Clusters that overlap, with a spectrum that decays as that of pooled image features does."""
    rng = np.random.default_rng(0)
    subjects, mixing = rng.normal(size=(_SUBJECTS, _FACTORS)), rng.normal(size=(_FACTORS, width))
    factors = subjects[rng.integers(_SUBJECTS, size=images)] + rng.normal(size=(images, _FACTORS))
    return ((factors / np.sqrt(np.arange(1, _FACTORS + 1))).astype("f4") @ mixing.astype("f4")).clip(0)


def measure(vectors: NDArray[np.float32]) -> dict[str, Any]:
    """Time the search, and hold a sample of its rows to the exact distances in floating point."""
    results = []
    seconds = cpu_seconds_of(lambda: results.append(nearest(vectors, NEIGHBOURS, torch.device("cpu"))))
    rows = torch.arange(0, len(vectors), max(1, len(vectors) // QUERIES))
    points, found = torch.from_numpy(vectors), torch.from_numpy(results[0])[rows]
    distances = torch.cdist(points[rows], points)
    mean_distance = distances.mean().item()
    distances[torch.arange(len(rows)), rows] = torch.inf
    exact, ours = distances.topk(found.shape[1], largest=False).values, distances.gather(1, found)
    return {
        "cpu_seconds": round(seconds, 2),
        "recall": round((ours <= exact[:, -1:]).float().mean().item(), 3),
        "distance_over_exact": round((ours.mean() / exact.mean()).item(), 3),
        "random_distance_over_exact": round(mean_distance / exact.mean().item(), 3),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.scale.neighbours", __doc__)
    parser.add_argument("--images", type=positive_int, default=10_000, help="and ten times as many")
    parser.add_argument("--width", type=positive_int, default=256, help="of the generated features")
    parser.add_argument(
        "--shards", nargs="+", help="measure on these images' features, and on a tenth of them"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.shards:
        shards = Shards(options.shards)
        vectors = mean_features(shards, np.arange(shards.image_count))
    else:
        vectors = generated_features(GROWTH * options.images, options.width)
    few, many = vectors[: len(vectors) // GROWTH], vectors
    results = {f"{len(part)}_images": measure(part) for part in (few, many)}
    small, large = (result["cpu_seconds"] for result in results.values())
    print_result(results | {"time_growth": round(large / max(small, 0.01), 1)}, options.json)


if __name__ == "__main__":
    main()
