"""How well sgparse.similarity agrees with people: Kendall's tau-c on Flickr8k-Expert."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pretrain.common.commandline import print_result
from sgparse.metric import compare_many


def tau_c(scores: Sequence[float], ratings: Sequence[float]) -> float:
    """Stuart's form. Ratings have few levels, so pairs are counted level against level."""
    values, levels = np.array(scores), np.array(ratings)
    balance = 0
    for level in np.unique(levels):
        lower, own = np.sort(values[levels < level]), values[levels == level]
        balance += int((lower.searchsorted(own) + lower.searchsorted(own, side="right") - len(lower)).sum())
    sides = min(len(set(scores)), len(set(ratings)))
    return 2 * balance * sides / (len(values) ** 2 * (sides - 1))


def main(argv: Sequence[str] | None = None) -> None:
    options = argparse.ArgumentParser(description=__doc__)
    default = Path("../shared/data/flickr8k_expert_half.json")
    options.add_argument("--ratings", type=Path, default=default, help="default: %(default)s")
    options.add_argument("--fast", action="store_true", help="the fast parser")
    options.add_argument("--json", action="store_true")
    args = options.parse_args(argv)

    rated = [
        (each["caption"], tuple(image["ground_truth"]), each["rating"])
        for image in json.loads(args.ratings.read_bytes()).values()
        for each in image["human_judgement"]
        if each["rating"] == each["rating"]  # the file has NaN for a missing rating
    ]
    pairs = list(dict.fromkeys((caption, references) for caption, references, _ in rated))
    scores = dict(zip(pairs, compare_many(pairs, fast=args.fast), strict=True))
    ratings = [rating for *_, rating in rated]
    result = {
        f"tau_c_{kind}": round(100 * tau_c([scores[c, r][kind] for c, r, _ in rated], ratings), 1)
        for kind in ("f_score", "soft")
    }
    print_result({"ratings": len(rated), **result}, args.json)


if __name__ == "__main__":
    main()
