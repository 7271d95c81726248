"""Captions to scene graphs whose nodes point back into the text. Runs on NumPy alone."""

import importlib
from typing import TYPE_CHECKING

from sgparse.graph import Attribute, Graph, Object, Relationship
from sgparse.stream import MAX_CHARACTERS, parse, parse_many

# The revision of the decoding rules, then the start of the SHA-256 of both weights files, end to end.
PARSER_VERSION = "5-f308cd70afce"

__all__ = [
    "MAX_CHARACTERS",
    "PARSER_VERSION",
    "Attribute",
    "Graph",
    "Object",
    "Relationship",
    "parse",
    "parse_many",
    "similarity",
]

if TYPE_CHECKING:
    from sgparse.metric import similarity
else:

    def __getattr__(name: str) -> object:
        """NumPy comes with the first use, so that the command can limit its threads before that."""
        if name != "similarity":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("sgparse.metric").similarity
