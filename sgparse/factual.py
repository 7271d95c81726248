"""FACTUAL's CSV files, and the tuple F1 by which graphs are compared with them."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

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
    precision: float
    recall: float


def read_rows(path: Path) -> list[Row]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file, restval="")
            if missing := {"caption", "scene_graph"}.difference(reader.fieldnames or ()):
                raise ValueError(f"{path} has no column named {' or '.join(sorted(missing))}")
            return [Row(row["caption"], read_facts(row["scene_graph"])) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a UTF-8 CSV file: {error}") from error


def read_facts(notation: str) -> list[Fact]:
    """Read "( girl , v:sit on , bed ) , ( girl , is , young )". Verb and instance marks are kept."""
    facts = (
        [part for part in body.split(",") if part.strip()] for body in re.findall(r"\(([^()]*)\)", notation)
    )
    return [_fact(parts) for parts in facts if parts]


def score(rows: Sequence[Row], graphs: Iterable[list[Fact]]) -> Score:
    pairs = [(_tuples(row.facts), _tuples(facts)) for row, facts in zip(rows, graphs, strict=True)]
    return Score(
        f1=100 * fmean(2 * len(a & b) / (len(a) + len(b)) if a or b else 1 for a, b in pairs),
        set_match=100 * fmean(a == b for a, b in pairs),
        precision=100 * fmean(len(a & b) / len(b) if b else not a for a, b in pairs),
        recall=100 * fmean(len(a & b) / len(a) if a else not b for a, b in pairs),
    )


def facts_of(graph: Mapping[str, Any]) -> list[Fact]:
    """From a graph in its JSON form."""
    names = dict(enumerate(node["name"] for node in graph["objects"]))
    facts = [
        *([name] for name in names.values()),
        *([names[a["object"]], "is", a["name"]] for a in graph.get("attributes", ())),
        *([names[r["subject"]], r["name"], names[r["object"]]] for r in graph.get("relationships", ())),
    ]
    return [_fact(parts) for parts in facts]


def _fact(parts: list[str]) -> Fact:
    match [" ".join(str.lower(part).split()) for part in parts]:
        case [subject, "is", attribute]:
            return subject, attribute
        case [subject, first, *rest, target]:
            return subject, " ".join([first, *rest]), target
        case plain:
            return tuple(plain)


def _tuples(facts: Iterable[Fact]) -> set[Fact]:
    """The facts without their marks, and each object that they name."""
    plain = {tuple(INSTANCE_MARK.sub("", VERB_MARK.sub("", part)) for part in fact) for fact in facts}
    return plain | {fact[:1] for fact in plain} | {fact[2:] for fact in plain if len(fact) == 3}
