"""Sentences to train on, and the files of captions and labels that they are read from."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgparse.model.sentences import Predicate, Structure, split_sentences

LABELS_VERSION = 1
# In place of a template, where a label gives a relationship's words and leaves its name to FACTUAL.
UNNAMED = ""


@dataclass
class Example:
    """A training sentence, its graph as ranges of words, and the names that feed the lexicon."""

    words: list[str]
    structure: Structure
    # What FACTUAL calls these words. The lexicon is counted from them.
    object_names: dict[range, str] = field(default_factory=dict)
    attribute_names: dict[range, str] = field(default_factory=dict)
    lemmas: dict[int, str] = field(default_factory=dict)
    # Words that the graph leaves out, perhaps by oversight. Nothing is learnt of them.
    unsure: list[int] = field(default_factory=list)

    def phrase(self, node: range) -> str:
        return " ".join(self.words[node.start : node.stop])


def read_sentences(path: Path) -> list[list[str]]:
    """Read captions from COCO's JSON layout, or from the first tab-separated column of a text file."""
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
    """Read the labels that hold their own `text`, or the `fingerprint` of one of the sentences.

    In word positions: `objects` are [first, last], `attributes` [object, first, last], and `relationships`
    [subject, template, object, verb or null], followed by the marker's first and last if there is one.
    `negations`, if any, are [last word of an attribute or subject, last word of its object, negating word].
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
        {(places[a], places[b]): places[word] for a, b, word in label.get("negations", ())},
    )
