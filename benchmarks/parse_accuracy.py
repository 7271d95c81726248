"""The parser's accuracy on each kind of text, against model-labelled graphs that are matched by span."""

import argparse
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pretrain.common.commandline import print_result
from sgparse import Attribute, Graph, Relationship
from sgparse.model.weights import SHIPPED, Weights
from sgparse.parser import Parser

LABELS = Path(__file__).with_name("parse_labels.jsonl")
CC_FILE = "formats/conceptual_captions/Validation_GCC-1.1.0-Validation.tsv"
FLICKR_FILE = "tasks/flickr/dataset_flickr30k.json.gz"
# Of each split: COCO's file, and the last digit of its Conceptual Captions line numbers.
SPLITS = {"dev": ("coco/captions_val.json", 5), "test": ("coco/captions_test.json", 0)}
# FACTUAL turns these round: "ear of a cat" is cat-have-ear, and "covered in snow" is snow-cover-it.
TURNED = {"of", "with", "covered in", "covered with"}
KINDS = ("objects", "attributes", "relationships")
QUOTATION_MARKS = "\"'\u201c\u2018"

Span = Sequence[int]
Label = dict[str, Any]


def read_captions(data: Path, split: str) -> dict[str, dict[int, str]]:
    """Read each source's captions, by id. The `long` ones are Flickr's, of 22 words or more."""
    coco, digit = SPLITS[split]
    annotations = json.loads((data / coco).read_bytes())["annotations"]
    lines = enumerate((data / CC_FILE).read_text(encoding="utf-8").split("\n"), 1)
    images = json.loads(gzip.decompress((data / FLICKR_FILE).read_bytes()))["images"]
    flickr = {sentence["sentid"]: sentence["raw"] for image in images for sentence in image["sentences"]}
    conceptual = {number: line.partition("\t")[0] for number, line in lines if number % 10 == digit}
    return {
        "coco": {annotation["id"]: annotation["caption"] for annotation in annotations},
        "cc": conceptual,
        "alt-text": conceptual,
        "flickr": flickr,
        "long": flickr,
    }


def compare(label: Label, graph: Graph) -> Counter[str]:
    """Count the labelled nodes that the graph has found, and its own nodes that are right and wrong.

    An object is known by the last word of its first mention, so "tennis court" and "court" are the same.
    A quotation must be found whole.
    """
    spans = [node.spans[0] for node in graph.objects]
    quotations = [(a, b) for a, b in label["objects"] if a and graph.text[a - 1] in QUOTATION_MARKS]
    compounds = [span for span in label["objects"] if tuple(span) not in quotations]

    def is_object(found: int, wanted: int) -> bool:
        start, end = label["objects"][wanted]
        if (start, end) in quotations:
            return spans[found] == (start, end)
        return _overlap([spans[found]], [(end - 1, end)])

    def describes(found: Attribute, wanted: Label) -> bool:
        has_words = _overlap(found.spans, [wanted["span"]])
        return has_words and _same_polarity(found, wanted) and is_object(found.object, wanted["object"])

    def links(found: Relationship, wanted: Label) -> bool:
        words = " ".join(graph.text[start:end] for start, end in wanted["spans"]).lower()
        ends = [(found.subject, found.object)]
        if words in TURNED or words.endswith("ed by"):
            ends.append((found.object, found.subject))
        has_words = _overlap(found.spans, wanted["spans"]) or not wanted["spans"]
        has_ends = any(
            is_object(s, subject) and is_object(o, wanted["object"])
            for s, o in ends
            for subject in wanted["subjects"]
        )
        return has_words and has_ends and _same_polarity(found, wanted)

    def splits_a_compound(*parts: Span) -> bool:
        return any(all(a <= start and end <= b for start, end in parts) for a, b in compounds)

    objects = [i for i, (start, end) in enumerate(spans) if not splits_a_compound((start, end + 1))]
    attributes = [a for a in graph.attributes if not splits_a_compound(*a.spans, spans[a.object])]
    related = [
        r for r in graph.relationships if r.spans or not splits_a_compound(spans[r.subject], spans[r.object])
    ]
    optional = label.get("optional_objects", ())
    labelled_objects = [{"object": i, "optional": i in optional} for i in range(len(label["objects"]))]
    counts = _count("objects", labelled_objects, objects, lambda i, wanted: is_object(i, wanted["object"]))
    counts += _count("attributes", label["attributes"], attributes, describes)
    counts += _count("relationships", label["relationships"], related, links)
    is_false = _total(counts, "wrong") > 0
    is_whole = _total(counts, "found") == _total(counts, "labelled")
    return counts + Counter(texts=1, false=int(is_false), wholly_right=int(is_whole and not is_false))


def _count(
    kind: str, labelled: list[Label], parsed: list[Any], matches: Callable[[Any, Label], bool]
) -> Counter[str]:
    """Count one kind of node. One that matches an optional label is neither right nor wrong."""
    required = [wanted for wanted in labelled if not wanted.get("optional")]
    return Counter(
        {
            f"{kind} labelled": len(required),
            f"{kind} found": sum(any(matches(node, wanted) for node in parsed) for wanted in required),
            f"{kind} right": sum(any(matches(node, wanted) for wanted in required) for node in parsed),
            f"{kind} wrong": sum(not any(matches(node, wanted) for wanted in labelled) for node in parsed),
        }
    )


def _total(counts: Counter[str], what: str, kinds: Sequence[str] = KINDS) -> int:
    return sum(counts[f"{kind} {what}"] for kind in kinds)


def _same_polarity(found: Attribute | Relationship, wanted: Label) -> bool:
    return found.name.startswith("not ") == wanted.get("negated", False)


def read_labels(split: str) -> list[Label]:
    header, *labels = map(json.loads, LABELS.read_text().splitlines())
    assert header == {"version": 1}
    return [label for label in labels if label["split"] == split]


def _overlap(first: Sequence[Span], second: Sequence[Span]) -> bool:
    return any(a < d and c < b for a, b in first for c, d in second)


def _f1(counts: Counter[str], kinds: Sequence[str]) -> float | None:
    labelled, found, right, wrong = (
        _total(counts, what, kinds) for what in ("labelled", "found", "right", "wrong")
    )
    if not labelled:
        return None
    recall, precision = found / labelled, right / max(right + wrong, 1)
    return round(200 * recall * precision / (recall + precision), 1) if found else 0.0


def summarise(counts: Counter[str]) -> dict[str, Any]:
    """Percentages: of graphs that are wholly right, of those with a false node, and F1 over the nodes."""
    return {
        "texts": counts["texts"],
        "wholly_right": round(100 * counts["wholly_right"] / counts["texts"], 1),
        "state_something_false": round(100 * counts["false"] / counts["texts"], 1),
        "f1": _f1(counts, KINDS),
        **{f"f1_{kind}": _f1(counts, [kind]) for kind in KINDS},
    }


def main(argv: Sequence[str] | None = None) -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, default=Path("../shared/data"), help="default: %(default)s")
    options.add_argument("--split", choices=SPLITS, default="dev", help="report on test (default: dev)")
    options.add_argument("--weights", type=Path, default=SHIPPED, help="default: the shipped ones")
    options.add_argument("--json", action="store_true")
    args = options.parse_args(argv)

    parser, labels = Parser(Weights.load(args.weights)), read_labels(args.split)
    captions = read_captions(args.data, args.split)
    graphs = parser.parse_many(
        label.get("text") or captions[label["source"]][label["id"]] for label in labels
    )
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    written: Counter[str] = Counter()
    for label, graph in zip(labels, graphs, strict=True):
        found = compare(label, graph)
        counts[label["source"]] += found
        if "text" in label:
            written += found
    if written:
        counts["all written"] = written
    print_result({source: summarise(each) for source, each in counts.items()}, args.json)


if __name__ == "__main__":
    main()
