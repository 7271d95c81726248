"""FACTUAL's CSV files, and the tuple F1 by which graphs are compared with them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from sgparse.graph import Graph

Fact = tuple[str, ...]  # (object,), (object, attribute) or (subject, predicate, object)

VERB_MARK = re.compile(r"^p?v:\s*")
INSTANCE_MARK = re.compile(r"(?<=[^\d\s]):\d+$")  # "cow:1", but not "10:30"


class Row(NamedTuple):
    caption: str
    facts: list[Fact]


class Score(NamedTuple):
    """Percentages, averaged over captions."""

    f1: float
    set_match: float


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        if missing := {"caption", "scene_graph"}.difference(reader.fieldnames or ()):
            raise ValueError(f"{path} has no column named {' or '.join(sorted(missing))}")
        return [Row(row["caption"], read_facts(row["scene_graph"])) for row in reader]


def read_facts(notation: str) -> list[Fact]:
    """Read "( girl , v:sit on , bed ) , ( girl , is , young )". Verb and instance marks are kept."""
    facts: list[Fact] = []
    for body in re.findall(r"\(([^()]*)\)", notation.lower()):
        match [" ".join(part.split()) for part in body.split(",") if part.strip()]:
            case [subject, "is", attribute]:
                facts.append((subject, attribute))
            case [subject, first, *rest, target]:
                facts.append((subject, " ".join([first, *rest]), target))
            case [_, *_] as parts:
                facts.append(tuple(parts))
    return facts


def score(rows: Sequence[Row], graphs: Iterable[Graph]) -> Score:
    pairs = [(_tuples(row.facts), _tuples(_facts(graph))) for row, graph in zip(rows, graphs, strict=True)]
    f1 = fmean(2 * len(a & b) / (len(a) + len(b)) if a or b else 1 for a, b in pairs)
    return Score(100 * f1, 100 * fmean(a == b for a, b in pairs))


def _facts(graph: Graph) -> list[Fact]:
    names = [node.name for node in graph.objects]
    return [
        *((name,) for name in names),
        *((names[a.object], a.name) for a in graph.attributes),
        *((names[r.subject], r.name, names[r.object]) for r in graph.relationships),
    ]


def _tuples(facts: Iterable[Fact]) -> set[Fact]:
    """The facts without their marks, and each object that they name."""
    plain = {tuple(INSTANCE_MARK.sub("", VERB_MARK.sub("", part)) for part in fact) for fact in facts}
    return plain | {fact[:1] for fact in plain} | {fact[2:] for fact in plain if len(fact) == 3}
