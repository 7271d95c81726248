"""Caption files, and the labels that give some of their captions a graph."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sgparse.model.sentences import split_sentences
from sgparse.model.structure import Predicate, Structure
from sgparse.training.example import Example

LABELS_VERSION = 1


def read_sentences(path: Path) -> list[list[str]]:
    """From COCO's JSON layout, or from the first tab-separated column of a text file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            captions = [annotation["caption"] for annotation in json.loads(text)["annotations"]]
        else:
            captions = [line.partition("\t")[0] for line in text.split("\n")]
        return [sentence.words for caption in captions for sentence in split_sentences(caption)]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is neither COCO's captions nor UTF-8 text: {error!r}") from error


def fingerprint(words: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:10]


def read_labels(path: Path, sentences: Iterable[list[str]]) -> list[Example]:
    """A label holds its own `text`, or the `fingerprint` of a sentence. Those of no sentence are left out.

    In word positions: `objects` are [first, last], `attributes` [object, first, last], and `relationships`
    [subject, template, object, verb or null], followed by the marker's first and last if there is one.
    """
    known = {fingerprint(words): words for words in sentences}
    examples = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            label = json.loads(line) if line.strip() else {}
            if number == 1 and label != {"version": LABELS_VERSION}:
                raise ValueError(f'the file must start with {{"version": {LABELS_VERSION}}}')
            if words := label["text"].split() if "text" in label else known.get(label.get("fingerprint", "")):
                examples.append(Example(words, _structure(label, range(len(words)))))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}, line {number}: not a label: {error!r}") from error
    return examples


def _structure(label: dict[str, Any], places: range) -> Structure:
    def node(first: int, last: int) -> range:
        return range(places[first], places[last] + 1)

    objects = [node(*ends) for ends in label["objects"]]
    return Structure(
        objects,
        [(node(*ends), objects[owner]) for owner, *ends in label["attributes"]],
        [
            (
                objects[s],
                Predicate(template, verb and places[verb], node(*ends) if ends else range(0)),
                objects[o],
            )
            for s, template, o, verb, *ends in label["relationships"]
        ],
    )
