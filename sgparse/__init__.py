"""Captions to scene graphs whose nodes point back into the text. Runs on NumPy alone."""

from sgparse.graph import Attribute, Graph, Object, Relationship
from sgparse.parser import MAX_CHARACTERS, PARSER_VERSION, parse, parse_many

__all__ = [
    "MAX_CHARACTERS",
    "PARSER_VERSION",
    "Attribute",
    "Graph",
    "Object",
    "Relationship",
    "parse",
    "parse_many",
]
