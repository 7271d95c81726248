"""A sentence's graph in word positions: what training aligns from gold graphs, and decoding finds."""

from typing import NamedTuple


class Predicate(NamedTuple):
    template: str
    verb: int | None
    marker: range  # empty if there is none


class Structure(NamedTuple):
    """Nodes are ranges of words."""

    objects: list[range]
    attributes: list[tuple[range, range]]  # attribute, object
    relationships: list[tuple[range, Predicate, range]]  # subject, predicate, object

    def phrase_start(self, noun: range) -> int:
        """The first word of an object, or of the attributes in front of it."""
        return min([noun.start, *(node.start for node, owner in self.attributes if owner == noun)])

    def used_words(self) -> set[int]:
        used = {i for node in self.objects for i in node} | {i for node, _ in self.attributes for i in node}
        for _, (_, verb, marker), _ in self.relationships:
            used.update(marker, () if verb is None else (verb,))
        return used
