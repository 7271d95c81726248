"""The dotted keys of a recipe's dataclass: their types, their defaults and their help."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

import docstring_parser

from pretrain.common.commandline import Parser, as_flag_value
from pretrain.common.errors import refuse_url
from pretrain.common.hub import is_hub_name

OPEN_SECTION = "deepspeed"  # its keys are DeepSpeed's to know
MANDATORY = "???"
"""A recipe's value for a key that the user must give."""


class Key(NamedTuple):
    """One setting of a recipe, under its dotted name."""

    name: str
    type: Any
    required: bool
    default: Any
    section: type

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is list

    @property
    def is_path(self) -> bool:
        return Path in (self.type, *get_args(self.type))


def keys_of(section: Any, prefix: str = "") -> Iterator[Key]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from keys_of(field.type, f"{prefix}{field.name}.")
        elif prefix + field.name != OPEN_SECTION:
            default = field.default_factory() if callable(field.default_factory) else field.default
            yield Key(prefix + field.name, field.type, default is dataclasses.MISSING, default, section)


def show_help(parser: Parser, keys: Mapping[str, Key], from_file: Mapping[str, Any]) -> NoReturn:
    descriptions = {
        (section, attribute.arg_name): attribute.description
        for section in {key.section for key in keys.values()}
        for base in reversed(section.__mro__[:-1])
        for attribute in _attributes(base)
    }
    for key in (key for key in keys.values() if key.name != "format_version"):
        notes = [descriptions.get((key.section, key.name.rpartition(".")[2]))]
        if get_origin(key.type) is Literal:
            notes.append(f"One of: {', '.join(map(str, get_args(key.type)))}.")
        value = from_file.get(key.name, key.default)
        shown = "none" if value in (None, []) else as_flag_value(value)
        notes.append("(required)" if value in (dataclasses.MISSING, MANDATORY) else f"(default: {shown})")
        parser.add_argument(
            f"--{key.name}",
            nargs="*" if key.is_list else None,
            metavar="PATH" if key.is_path else "VALUE",
            help=" ".join(filter(None, notes)).replace("%", "%%"),
        )
    parser.epilog = f"--{OPEN_SECTION}.KEY VALUE passes a further key to DeepSpeed's configuration."
    parser.print_help()
    parser.exit()


@cache
def _attributes(section: type) -> list[docstring_parser.DocstringParam]:
    return docstring_parser.parse_from_object(section).params


def normalised(value: Any, key: Key) -> Any:
    """Convert what pydantic would not: a lone item to a list, `none`, `null`, paths and numeric choices."""
    if key.is_list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [] if items == ["none"] else [_normalised_item(item, key) for item in items]
    return _normalised_item(value, key)


def _normalised_item(value: Any, key: Key) -> Any:
    if not isinstance(value, str | int):
        return value
    if value == "null":
        return None
    if key.is_path and not (key.name == "init" and is_hub_name(str(value))):
        refuse_url(key.name, value)
        return os.path.abspath(str(value))  # noqa: PTH100
    if get_origin(key.type) is Literal:
        return {str(choice): choice for choice in get_args(key.type)}.get(str(value), value)
    return value
