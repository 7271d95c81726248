"""Score generated captions against their references. The values are not those of the official SPICE."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from sgparse import captions, files
from sgparse.safe_text import printable
from sgparse.workers import one_thread


def read_coco(name: str) -> dict[str, list[dict[str, Any]]]:
    """The entries of a results file or of an annotations file, by image. The ids 5 and "5" are one."""
    with files.open_input(name) as file:
        try:
            data = json.load(file)
        except (ValueError, RecursionError) as error:
            raise files.BadInput(f"{name} is not JSON in UTF-8: {error}") from error
    entries = data.get("annotations") if isinstance(data, dict) else data
    if not (entries and isinstance(entries, list)):
        raise files.BadInput(f'{name} has no list of captions, at its top or under "annotations"')
    by_image = defaultdict(list)
    for number, entry in enumerate(entries, 1):
        match entry:
            case {"image_id": int() | str() as image, "caption": str(caption)}:
                captions.check(caption, f"{name}, entry {number}")
                by_image[str(image)].append(entry)
            case _:
                raise files.BadInput(
                    f"{name}, entry {number}: needs an image_id, and a string as its caption"
                )
    return by_image


def evaluate(args: argparse.Namespace) -> dict[str, float]:
    from sgparse.metric import KINDS, compare_many  # late: see __init__.py

    results, references = read_coco(args.results), read_coco(args.references)
    for image, entries in results.items():
        if len(entries) > 1:
            raise files.BadInput(f"{args.results} has {len(entries)} captions for image {image}; give one")
        if image not in references:
            raise files.BadInput(f"{args.references} has no caption for image {image} of {args.results}")
    pairs = ((own["caption"], [x["caption"] for x in references[image]]) for image, (own,) in results.items())
    scores = list(compare_many(pairs, args.fast))
    if args.per_image:
        for (entry,), each in zip(results.values(), scores, strict=True):
            print(json.dumps({"image_id": entry["image_id"], **each}))
    values = {kind: [each[kind] for each in scores if kind in each] for kind in ("f_score", "soft", *KINDS)}
    return {"images": len(scores)} | {kind: round(fmean(some), 4) for kind, some in values.items() if some}


@one_thread()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("sgparse-evaluate", description=__doc__, allow_abbrev=False)
    parser.add_argument("results", help='COCO\'s results file: [{"image_id": 1, "caption": "..."}, ...]')
    parser.add_argument("references", help="COCO's annotations file, such as captions_val2014.json")
    parser.add_argument("--per_image", action="store_true", help="first a line for each image (default: off)")
    parser.add_argument("--fast", action="store_true", help="use the fast parser (default: off)")
    try:
        print(json.dumps(evaluate(parser.parse_args(argv))))
    except BrokenPipeError:
        pass  # the reader has all that it wants
    except (files.BadInput, OSError) as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
