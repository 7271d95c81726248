"""The parser's accuracy on full sentences: model-labelled facts found by span."""

import argparse
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pretrain.common.commandline import print_result
from sgparse import Graph, Relationship
from sgparse.model.weights import SHIPPED, Weights
from sgparse.parser import Parser

LABELS = Path(__file__).with_name("parse_labels.jsonl")
CC_FILE = "formats/conceptual_captions/Validation_GCC-1.1.0-Validation.tsv"
FLICKR_FILE = "tasks/flickr/dataset_flickr30k.json.gz"
# Of each split: COCO's file, and the last digit of its Conceptual Captions line numbers.
SPLITS = {"dev": ("coco/captions_val.json", 5), "test": ("coco/captions_test.json", 0)}
# FACTUAL turns these round: "ear of a cat" is cat-have-ear, and "covered in snow" is snow-cover-it.
TURNED = {"of", "with", "covered in", "covered with"}

Span = Sequence[int]
Label = dict[str, Any]


def read_captions(data: Path, split: str) -> dict[str, dict[int, str]]:
    """Each source's captions by id. The `long` ones are Flickr's, of 22 words or more."""
    coco, digit = SPLITS[split]
    annotations = json.loads((data / coco).read_bytes())["annotations"]
    lines = enumerate((data / CC_FILE).read_text(encoding="utf-8").split("\n"), 1)
    images = json.loads(gzip.decompress((data / FLICKR_FILE).read_bytes()))["images"]
    flickr = {sentence["sentid"]: sentence["raw"] for image in images for sentence in image["sentences"]}
    return {
        "coco": {annotation["id"]: annotation["caption"] for annotation in annotations},
        "cc": {number: line.partition("\t")[0] for number, line in lines if number % 10 == digit},
        "flickr": flickr,
        "long": flickr,
    }


def compare(label: Label, graph: Graph) -> Counter[str]:
    """Objects are known by their last word, so "tennis court" and "court" are the same."""

    def is_object(found: int, wanted: int) -> bool:
        end = label["objects"][wanted][1]
        return _overlap(graph.objects[found].spans, [(end - 1, end)])

    def links(found: Relationship, wanted: Label, subjects: list[int]) -> bool:
        words = " ".join(graph.text[start:end] for start, end in wanted["spans"]).lower()
        ends = [(found.subject, found.object)]
        if words in TURNED or words.endswith("ed by"):
            ends.append((found.object, found.subject))
        has_words = _overlap(found.spans, wanted["spans"]) or not wanted["spans"]
        return has_words and any(
            is_object(s, subject) and is_object(o, wanted["object"]) for s, o in ends for subject in subjects
        )

    def splits_a_compound(*spans: Span) -> bool:
        return any(all(a <= start and end <= b for start, end in spans) for a, b in label["objects"])

    spans = [node.spans[0] for node in graph.objects]
    attributes = [a for a in graph.attributes if not splits_a_compound(*a.spans, spans[a.object])]
    related = [
        r for r in graph.relationships if r.spans or not splits_a_compound(spans[r.subject], spans[r.object])
    ]
    kinds: dict[str, tuple[list[Label], list[Any], Callable[[Any, Label], bool]]] = {
        "attributes": (
            label["attributes"],
            attributes,
            lambda a, wanted: is_object(a.object, wanted["object"]) and _overlap(a.spans, [wanted["span"]]),
        ),
        "relationships": (label["relationships"], related, lambda r, w: links(r, w, w["subjects"])),
        "relationships_first_reading": (
            label["relationships"],
            related,
            lambda r, w: links(r, w, w["subjects"][:1]),
        ),
    }
    counts: Counter[str] = Counter()
    for kind, (labelled, parsed, matches) in kinds.items():
        required = [wanted for wanted in labelled if not wanted.get("optional")]
        counts[f"{kind} labelled"] = len(required)
        counts[f"{kind} found"] = sum(any(matches(node, wanted) for node in parsed) for wanted in required)
        # A node that matches an optional label is neither right nor wrong.
        counts[f"{kind} right"] = sum(any(matches(node, wanted) for wanted in required) for node in parsed)
        counts[f"{kind} wrong"] = sum(
            not any(matches(node, wanted) for wanted in labelled) for node in parsed
        )
    return counts


def read_labels(split: str) -> list[Label]:
    header, *labels = map(json.loads, LABELS.read_text().splitlines())
    assert header == {"version": 1}
    return [label for label in labels if label["split"] == split]


def _overlap(first: Sequence[Span], second: Sequence[Span]) -> bool:
    return any(a < d and c < b for a, b in first for c, d in second)


def _percentages(counts: Counter[str]) -> dict[str, Any]:
    return {
        kind: {
            "labelled": counts[f"{kind} labelled"],
            "recall": round(100 * counts[f"{kind} found"] / counts[f"{kind} labelled"], 1),
            "precision": round(
                100 * counts[f"{kind} right"] / (counts[f"{kind} right"] + counts[f"{kind} wrong"]), 1
            ),
        }
        for kind in ("attributes", "relationships", "relationships_first_reading")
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
    graphs = parser.parse_many(captions[label["source"]][label["id"]] for label in labels)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for label, graph in zip(labels, graphs, strict=True):
        counts[label["source"]] += compare(label, graph)
    counts["all"] = sum(counts.values(), Counter())
    result = {source: _percentages(each) for source, each in counts.items()}
    print_result({"labelled_captions": len(labels), **result}, args.json)


if __name__ == "__main__":
    main()
