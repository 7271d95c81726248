"""The share of plain sentences whose graph is wholly right, on templates and words unseen in training."""

import argparse
import random
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pretrain.common.commandline import print_result
from sgparse import Graph
from sgparse.model.weights import SHIPPED, Weights
from sgparse.parser import Parser
from sgparse.training.generator import inflect

TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

Facts = set[tuple[str, ...]]


def fill(template: str, rng: random.Random) -> tuple[str, Facts]:
    chosen = {name: rng.sample(words.split(), 3) for name, words in TABLES["words"].items()}

    def word(slot: re.Match[str]) -> str:
        return inflect(chosen[slot[1]][int(slot[2]) - 1], slot[3] or "base", False, {}, rng)

    text, notation = re.sub(r"\{([a-z]+)(\d):?(\w*)\}", word, template).split(" | ")
    facts = {tuple(fact.split(",")) for fact in notation.split("; ")}
    objects = {(name,) for fact in facts for name in (fact[0], *fact[2:])}
    return re.sub(r"\b([Aa]) (?=[aeiou])", r"\1n ", text), facts | objects


def facts_of(graph: Graph) -> Facts:
    seen, names = Counter[str](), []
    for node in graph.objects:
        seen[node.name] += 1
        names.append(node.name if seen[node.name] == 1 else f"{node.name} #{seen[node.name]}")
    return {
        *((name,) for name in names),
        *((names[a.object], a.name) for a in graph.attributes),
        *((names[r.subject], r.name, names[r.object]) for r in graph.relationships),
    }


def sentences(count: int) -> Iterator[tuple[str, str, Facts]]:
    rng = random.Random(0)
    for construction, templates in TABLES["constructions"].items():
        for number in range(count):
            yield construction, *fill(templates[number % len(templates)], rng)


def main(argv: Sequence[str] | None = None) -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--weights", type=Path, default=SHIPPED, help="default: the shipped ones")
    options.add_argument("--count", type=int, default=60, help="of each construction (default: %(default)s)")
    options.add_argument("--json", action="store_true")
    args = options.parse_args(argv)

    cases = list(sentences(args.count))
    graphs = Parser(Weights.load(args.weights)).parse_many(text for _, text, _ in cases)
    right = Counter[str]()
    for (construction, _, facts), graph in zip(cases, graphs, strict=True):
        right[construction] += facts_of(graph) == facts
    shares = {name: round(100 * count / args.count, 1) for name, count in right.items()}
    total = round(100 * right.total() / len(cases), 1)
    print_result({"sentences": len(cases), "wholly_right": total, "by_construction": shares}, args.json)


if __name__ == "__main__":
    main()
