"""A sentence to train on."""

from dataclasses import dataclass, field

from sgparse.model.structure import Structure

# In place of a template, where a label gives a relationship's words and leaves its name to FACTUAL.
UNNAMED = ""


@dataclass
class Example:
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
