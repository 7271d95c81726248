"""Score generated captions against their references. The values are not those of the official SPICE."""

import argparse
import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from sgparse import PARSER_VERSION, captions, files
from sgparse.safe_text import printable
from sgparse.workers import one_thread

IMAGE_COLUMNS = ("image_id", "img_id", "image", "file_name", "file", "image_path", "id")
_JSON_LINES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
# VizWiz marks its spam and its stock sentence so.
_REJECTED = ("is_rejected", "is_precanned")


def _entries(name: str, column: str | None) -> Iterator[tuple[str, Any, Any]]:
    """The place, the fields and the caption of each entry in a table, in JSON Lines or in COCO's JSON."""
    input_format = captions.format_of(name)
    with files.open_input(name) as file:
        if input_format not in ("csv", "tsv") and not name.lower().endswith(_JSON_LINES):
            try:
                data = json.loads(text := file.read())
            except (ValueError, RecursionError) as error:
                if not text.lstrip().startswith("{") or getattr(error, "msg", "") != "Extra data":
                    raise files.BadInput(
                        f"{name} is not JSON in UTF-8, nor named .csv or .tsv: {error}"
                    ) from error
                file, input_format = io.StringIO(text), "jsonl"
            else:
                entries = data.get("annotations") if isinstance(data, dict) else data
                for number, entry in enumerate(entries if isinstance(entries, list) else [], 1):
                    fields = entry if isinstance(entry, dict) else {}
                    caption = captions.field_of(fields, [column] if column else captions.CAPTION_COLUMNS)
                    yield f"{name}, entry {number}", fields, caption
                return
        for number, fields, caption in captions.read_entries(file, name, input_format, column):
            if fields or caption:
                yield f"{name}, line {number}", fields, caption


def read_by_image(name: str, column: str | None, id_column: str | None) -> dict[str, list[tuple[Any, str]]]:
    """Each image's captions, after its id as the file has it. The ids 5, "5" and "5.0" are one."""
    by_image = defaultdict(list)
    for place, fields, caption in _entries(name, column):
        image = captions.field_of(fields, [id_column] if id_column else IMAGE_COLUMNS)
        if type(image) not in (int, float, str) or image == "" or not isinstance(caption, str):
            raise files.BadInput(f"{place}: needs an {id_column or 'image_id'}, and a string as its caption")
        captions.check(caption, place)
        if not any(str(fields.get(mark)).lower() in ("true", "1") for mark in _REJECTED):
            by_image[re.sub(r"(?<=\d)\.0+$", "", str(image))].append((image, caption))
    if not by_image:
        raise files.BadInput(f'{name} has no list of captions, at its top or under "annotations"')
    return by_image


def evaluate(args: argparse.Namespace) -> dict[str, float]:
    from sgparse.metric import KINDS, compare_many  # late: see __init__.py

    results = read_by_image(args.results, args.column, args.id_column)
    references = read_by_image(args.references, args.column, args.id_column)
    pairs = []
    for image, entries in results.items():
        if len(entries) > 1:
            raise files.BadInput(f"{args.results} has {len(entries)} captions for image {image}; give one")
        if not (texts := [text for _, text in references.get(image, []) if text.strip()]):
            raise files.BadInput(f"{args.references} has no caption for image {image} of {args.results}")
        pairs.append((entries[0][1], texts))
    scores = list(compare_many(pairs, args.fast))
    if args.per_image:
        for [(image, _)], each in zip(results.values(), scores, strict=True):
            print(json.dumps({"image_id": image, **each}))
    values = {kind: [each[kind] for each in scores if kind in each] for kind in ("f_score", "soft", *KINDS)}
    return {"images": len(scores)} | {kind: round(fmean(some), 4) for kind, some in values.items() if some}


@one_thread()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("sgparse-evaluate", description=__doc__, allow_abbrev=False)
    parser.add_argument("results", help="a caption for each image_id: COCO's JSON, JSON Lines, CSV or TSV")
    parser.add_argument("references", help="likewise, such as COCO's captions_val2014.json")
    parser.add_argument(
        "--column", metavar="NAME", help="the caption's key or column (default: as in sgparse)"
    )
    parser.add_argument(
        "--id_column", metavar="NAME", help=f"the image's (default: {', '.join(IMAGE_COLUMNS)})"
    )
    parser.add_argument("--per_image", action="store_true", help="first a line for each image (default: off)")
    parser.add_argument("--fast", action="store_true", help="use the fast parser (default: off)")
    parser.add_argument("--version", action="version", version=PARSER_VERSION)
    try:
        print(json.dumps(evaluate(parser.parse_args(argv))))
    except BrokenPipeError:
        pass  # the reader has all that it wants
    except (files.BadInput, OSError) as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
