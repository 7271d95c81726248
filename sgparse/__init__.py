"""Captions to scene graphs whose nodes point back into the text. Runs on NumPy alone."""

import importlib
from typing import TYPE_CHECKING

from sgparse.graph import Attribute, Graph, Object, Relationship
from sgparse.stream import parse_many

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

if TYPE_CHECKING:
    from sgparse.parser import MAX_CHARACTERS, PARSER_VERSION, parse
else:

    def __getattr__(name: str) -> object:
        """NumPy comes with the first use, so that the command can limit its threads before that."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module("sgparse.parser"), name))
