"""A graph as text, for programs and for people. All but the tree take exactly one line."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator

from sgparse.graph import Graph

_DOT_WIDTH = 60
# Line ends, a terminal's escapes, changes of writing direction, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def as_json(graph: Graph) -> str:
    return json.dumps(graph.to_dict())


def as_triples(graph: Graph) -> str:
    """FACTUAL's notation, which knows objects only by their names."""
    names = [node.name for node in graph.objects]
    linked = {a.object for a in graph.attributes}.union(*((r.subject, r.object) for r in graph.relationships))
    facts = [*graph.triples(), *((name,) for number, name in enumerate(names) if number not in linked)]
    return " , ".join(f"( {' , '.join(map(_in_triple, fact))} )" for fact in dict.fromkeys(facts))


def as_dot(graph: Graph) -> str:
    statements = [f"label={_in_dot(graph.text)}", "labelloc=t", "rankdir=LR"]
    for number, node in enumerate(graph.objects):
        statements.append(f"o{number} [label={_in_dot(node.name)}, shape=box]")
    for number, attribute in enumerate(graph.attributes):
        statements.append(f"a{number} [label={_in_dot(attribute.name)}, shape=plaintext]")
        statements.append(f"o{attribute.object} -> a{number} [style=dashed, arrowhead=none]")
    for edge in graph.relationships:
        statements.append(f"o{edge.subject} -> o{edge.object} [label={_in_dot(edge.name)}]")
    return f"digraph {{ {'; '.join(statements)} }}"


def as_tree(graph: Graph) -> str:
    """The caption, each object with its attributes, and beneath that the edges which leave it."""
    names = _distinct_names(graph)
    attributes, edges = ([list[str]() for _ in names] for _ in range(2))
    for attribute in graph.attributes:
        attributes[attribute.object].append(attribute.name)
    for edge in graph.relationships:
        edges[edge.subject].append(f"{edge.name} → {names[edge.object]}")
    lines = [graph.text]
    for (branch, trunk), name, own, leaving in zip(_branches(names), names, attributes, edges, strict=True):
        lines.append(branch + name + (f": {', '.join(own)}" if own else ""))
        lines += (trunk + twig + text for (twig, _), text in zip(_branches(leaving), leaving, strict=True))
    return "\n".join(map(_printable, lines))


FORMATS: dict[str, Callable[[Graph], str]] = {
    "jsonl": as_json,
    "triples": as_triples,
    "dot": as_dot,
    "tree": as_tree,
}


def with_id(entry: str, output_format: str, identifier: object) -> str:
    """An entry of that format, with the id of its caption."""
    if output_format == "jsonl":
        return entry if identifier is None else f'{{"id": {json.dumps(identifier)}, {entry[1:]}'
    text = "" if identifier is None else str(identifier)
    if output_format == "dot":
        return f"digraph {_in_dot(text)}{entry.removeprefix('digraph')}"
    return f"{_printable(text)}\t{entry}"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text)


def _in_triple(name: str) -> str:
    """The notation has no escapes, so `1,000` becomes `1000`."""
    return " ".join(re.sub(r"[,()]", "", _printable(name)).split())


def _in_dot(text: str) -> str:
    """In a label, Graphviz reads backslashes and HTML's entities. It also limits each string's length."""
    lines = textwrap.wrap(_printable(text), _DOT_WIDTH, break_on_hyphens=False)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + '\\n" + "'.join(escaped) + '"'


def _distinct_names(graph: Graph) -> list[str]:
    totals, seen, names = Counter(node.name for node in graph.objects), Counter[str](), []
    for node in graph.objects:
        seen[node.name] += 1
        names.append(f"{node.name} #{seen[node.name]}" if totals[node.name] > 1 else node.name)
    return names


def _branches(items: list[str]) -> Iterator[tuple[str, str]]:
    """What goes before each item, and before the lines beneath it."""
    for number in range(1, len(items) + 1):
        yield ("└── ", "    ") if number == len(items) else ("├── ", "│   ")
