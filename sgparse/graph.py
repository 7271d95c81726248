"""The scene graph and its JSON form."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import networkx

# [start, end) character offsets into the caption. An implied node has none.
Spans = tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class Object:
    """A thing that a caption names, with the span of each mention."""

    name: str
    spans: Spans


@dataclass(frozen=True, slots=True)
class Attribute:
    """A property of `Graph.objects[object]`."""

    object: int
    name: str
    spans: Spans


@dataclass(frozen=True, slots=True)
class Relationship:
    """An edge from `Graph.objects[subject]` to `Graph.objects[object]`."""

    subject: int
    name: str
    object: int
    spans: Spans


@dataclass(frozen=True, slots=True)
class Graph:
    """A caption's scene graph. Names are normalised; spans index `text`, which is left as it came."""

    text: str
    objects: tuple[Object, ...] = ()
    attributes: tuple[Attribute, ...] = ()
    relationships: tuple[Relationship, ...] = ()

    def triples(self) -> list[tuple[str, str, str]]:
        """By name: each attribute as (object, "is", attribute), then each relationship."""
        names = [node.name for node in self.objects]
        return [
            *((names[a.object], "is", a.name) for a in self.attributes),
            *((names[r.subject], r.name, names[r.object]) for r in self.relationships),
        ]

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """A node for each object, keyed by its index, and an edge for each relationship."""
        try:
            import networkx
        except ImportError as error:
            raise ImportError("to_networkx needs networkx: pip install networkx") from error
        graph = networkx.MultiDiGraph(text=self.text)
        for index, node in enumerate(self.objects):
            graph.add_node(index, name=node.name, spans=node.spans, attributes=[])
        for attribute in self.attributes:
            graph.nodes[attribute.object]["attributes"].append(attribute.name)
        for edge in self.relationships:
            graph.add_edge(edge.subject, edge.object, name=edge.name, spans=edge.spans)
        return graph

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "objects": [{"name": o.name, "spans": _as_lists(o.spans)} for o in self.objects],
            "attributes": [
                {"object": a.object, "name": a.name, "spans": _as_lists(a.spans)} for a in self.attributes
            ],
            "relationships": [
                {"subject": r.subject, "name": r.name, "object": r.object, "spans": _as_lists(r.spans)}
                for r in self.relationships
            ],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            data["text"],
            tuple(Object(o["name"], _as_spans(o["spans"])) for o in data["objects"]),
            tuple(Attribute(a["object"], a["name"], _as_spans(a["spans"])) for a in data["attributes"]),
            tuple(
                Relationship(r["subject"], r["name"], r["object"], _as_spans(r["spans"]))
                for r in data["relationships"]
            ),
        )


def _as_lists(spans: Spans) -> list[list[int]]:
    return [[start, end] for start, end in spans]


def _as_spans(pairs: Iterable[Sequence[int]]) -> Spans:
    return tuple((start, end) for start, end in pairs)
