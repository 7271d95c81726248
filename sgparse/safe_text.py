"""Users' text, made safe for a terminal and for libraries that need valid Unicode."""

import re

# Control characters but for tab and line feed, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with whatever a terminal would obey, or fail to encode, spelled as an escape."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def without_surrogates(text: str) -> str:
    """`text` with a `?` for half an emoji, or for a byte of a name or an argument that was not UTF-8."""
    return text.encode(errors="replace").decode()
