"""The parser's accuracy on full sentences: model-labelled facts found by span, and nouns covered."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pretrain.commandline import print_result
from sgparse import Graph, Relationship
from sgparse.parser import Parser
from sgparse.training.context import SPACY_MODEL, noun_heads
from sgparse.weights import SHIPPED, Weights

LABELS = Path(__file__).with_name("parse_labels.jsonl")
CC_FILE = "formats/conceptual_captions/Validation_GCC-1.1.0-Validation.tsv"
# Of each split: COCO's file, and the last digit of its Conceptual Captions line numbers.
SPLITS = {"dev": ("coco/captions_val.json", 5), "test": ("coco/captions_test.json", 0)}
# FACTUAL turns these round: "ear of a cat" is cat-have-ear, and "covered in snow" is snow-cover-it.
TURNED = {"of", "with", "covered in", "covered with"}

Span = Sequence[int]
Label = dict[str, Any]


def read_captions(data: Path, split: str) -> dict[str, dict[int, str]]:
    coco, digit = SPLITS[split]
    annotations = json.loads((data / coco).read_bytes())["annotations"]
    lines = enumerate((data / CC_FILE).read_text(encoding="utf-8").split("\n"), 1)
    return {
        "coco": {annotation["id"]: annotation["caption"] for annotation in annotations},
        "cc": {number: line.partition("\t")[0] for number, line in lines if number % 10 == digit},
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


def _covered_nouns(graphs: list[Graph]) -> Iterator[bool]:
    import spacy

    reader = spacy.load(SPACY_MODEL, exclude=["ner", "lemmatizer"])
    for graph, doc in zip(graphs, reader.pipe(graph.text for graph in graphs), strict=True):
        spans = [
            span for node in (*graph.objects, *graph.attributes, *graph.relationships) for span in node.spans
        ]
        for head in noun_heads(doc):
            yield _overlap(spans, [(doc[head].idx, doc[head].idx + len(doc[head]))])


def main(argv: Sequence[str] | None = None) -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, default=Path("../shared/data"), help="default: %(default)s")
    options.add_argument("--split", choices=SPLITS, default="dev", help="choose on dev, report on test")
    options.add_argument("--weights", type=Path, default=SHIPPED)
    options.add_argument("--json", action="store_true")
    args = options.parse_args(argv)

    parser, labels = Parser(Weights.load(args.weights)), read_labels(args.split)
    result: dict[str, Any] = {}
    total: Counter[str] = Counter()
    for source, captions in read_captions(args.data, args.split).items():
        graphs = dict(zip(captions, parser.parse_many(captions.values()), strict=True))
        counts = sum((compare(x, graphs[x["id"]]) for x in labels if x["source"] == source), Counter())
        covered = list(_covered_nouns(list(graphs.values())))
        result[source] = _percentages(counts) | {"nouns_covered": round(100 * sum(covered) / len(covered), 1)}
        total += counts
    print_result({"labelled_captions": len(labels), **result, "both": _percentages(total)}, args.json)


if __name__ == "__main__":
    main()
