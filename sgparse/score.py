"""Score any parser's graphs against gold graphs in FACTUAL's layout."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from sgparse.factual import Fact, facts_of, read_facts, read_rows, score
from sgparse.safe_text import printable


def read_predictions(path: Path) -> list[list[Fact]]:
    """A graph a line: sgparse's JSON, whose spans may be missing, or FACTUAL's notation."""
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
