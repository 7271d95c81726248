"""Score any parser's graphs against gold graphs in FACTUAL's layout, by the F1 of their tuples."""

import argparse
import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from sgparse import PARSER_VERSION
from sgparse.safe_text import printable

Fact = tuple[str, ...]  # (object,), (object, attribute) or (subject, predicate, object)

VERB_MARK = re.compile(r"^p?v:\s*")
INSTANCE_MARK = re.compile(r"(?<=[^\d\s]):\d+$")  # "cow:1", but not "10:30"


class Row(NamedTuple):
    """A caption with the facts of its gold graph."""

    caption: str
    facts: list[Fact]


class Score(NamedTuple):
    """A parser's scores against gold graphs: percentages, averaged over captions."""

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
    """The facts of a graph in its JSON form."""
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


def read_predictions(path: Path) -> list[list[Fact]]:
    """Read a graph a line: sgparse's JSON, whose spans may be missing, or FACTUAL's notation."""
    graphs = []
    for number, raw in enumerate(path.read_bytes().splitlines(), 1):
        try:
            line = raw.decode("utf-8-sig").strip()
            if line and line[0] not in "{(":
                raise ValueError("it must start with { or (")
            if line.startswith("(") and line.count("(") != line.count(")"):
                print(f"{path}, line {number}: a fact lacks a bracket, and is left out", file=sys.stderr)
            graphs.append(facts_of(json.loads(line)) if line.startswith("{") else read_facts(line))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: not a graph: {error!r}") from error
    return graphs


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sgparse.score", description=__doc__)
    parser.add_argument("gold", type=Path, help="a CSV with the columns caption and scene_graph")
    parser.add_argument("predicted", type=Path, help="a graph a line, in gold's order: JSON or triples")
    parser.add_argument("--version", action="version", version=PARSER_VERSION)
    args = parser.parse_args(argv)
    try:
        rows, graphs = read_rows(args.gold), read_predictions(args.predicted)
        if not any(graphs[len(rows) :]):  # blank lines at the end
            del graphs[len(rows) :]
        if not rows or len(rows) != len(graphs):
            raise ValueError(f"{args.gold} has {len(rows)} graphs, and {args.predicted} has {len(graphs)}")
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {printable(str(error))}\n")
    result = {name: round(value, 2) for name, value in score(rows, graphs)._asdict().items()}
    print(json.dumps({"captions": len(rows), **result}))


if __name__ == "__main__":
    main()
