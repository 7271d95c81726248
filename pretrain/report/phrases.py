"""Phrases with their true and their chosen box, which a task leaves in its run's folder for the report."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from pydantic import PositiveFloat

from pretrain.common.files import read_versioned_json, write_json

FORMAT_VERSION = 1
PHRASES_FILE = "phrases.json"

_MOST_PHRASES = 200

Box = tuple[float, float, float, float]


@dataclass
class Phrase:
    image: str
    """The name of its file, or else its id."""
    image_size: tuple[PositiveFloat, PositiveFloat]
    text: str
    true_box: Box
    """x1, y1, x2, y2 in the image's pixels."""
    chosen_box: Box


@dataclass
class _Stored:
    format_version: int
    phrases: list[Phrase]


def write_phrases(run: Path, phrases: Iterable[Phrase]) -> None:
    """Keep the first few, in place of any earlier ones."""
    write_json(run / PHRASES_FILE, asdict(_Stored(FORMAT_VERSION, list(islice(phrases, _MOST_PHRASES)))))


def read_phrases(run: Path, count: int) -> Sequence[Phrase]:
    """The first phrase of each of the first `count` images."""
    if not (path := run / PHRASES_FILE).exists():
        return []
    firsts: dict[str, Phrase] = {}
    for phrase in read_versioned_json(path, _Stored, FORMAT_VERSION).phrases:
        firsts.setdefault(phrase.image, phrase)
    return list(firsts.values())[:count]
