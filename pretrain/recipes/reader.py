"""A recipe from its defaults, then a YAML file, then dotted flags."""

import argparse
import dataclasses
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import docstring_parser
import yaml
from jsonargparse import Namespace
from pydantic import TypeAdapter

from pretrain.commandline import Parser
from pretrain.engine.command import add_mode_flags
from pretrain.engine.config import RECIPE_VERSION, RunRecipe, dotted
from pretrain.errors import InputError, did_you_mean
from pretrain.files import check_version, read_yaml, validating

Recipe = TypeVar("Recipe", bound=RunRecipe)

_OPEN_SECTION = "deepspeed"  # its keys are DeepSpeed's to know


class _Key(NamedTuple):
    name: str
    type: Any
    required: bool
    help: str

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is list

    @property
    def is_path(self) -> bool:
        return Path in (self.type, *get_args(self.type))


def _keys(section: Any, prefix: str = "") -> Iterator[_Key]:
    descriptions = {
        attribute.arg_name: attribute.description
        for base in reversed(section.__mro__[:-1])
        for attribute in docstring_parser.parse_from_object(base).params
    }
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
            continue
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        choices = get_args(field.type) if get_origin(field.type) is Literal else ()
        notes = [descriptions.get(field.name), f"One of: {', '.join(map(str, choices))}." if choices else ""]
        yield _Key(prefix + field.name, field.type, required, " ".join(filter(None, notes)))


def shipped_recipes(package: str) -> dict[str, Path]:
    folder = Path(importlib.import_module(package).__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(schema: type[Recipe], package: str, program: str, about: str, arguments: list[str]) -> Recipe:
    """`package` holds the shipped YAML files. Relative paths count from the working directory."""
    keys = [key for key in _keys(schema) if key.name != _OPEN_SECTION]
    shipped = shipped_recipes(package)
    parser = Parser(program, about, usage="%(prog)s --recipe RECIPE --out RUN [--KEY VALUE ...]")
    parser.add_argument("--recipe", help=f"A YAML file, or one of: {', '.join(shipped)}.")
    for key in (key for key in keys if key.name != "format_version"):
        # Without types: pydantic checks the values below, and words its complaints in one line.
        parser.add_argument(
            f"--{key.name}",
            nargs="*" if key.is_list else None,
            default=argparse.SUPPRESS,
            metavar="PATH" if key.is_path else "VALUE",
            help=key.help,
        )
    passed_through = {
        flag[2:].partition("=")[0] for flag in arguments if flag.startswith(f"--{_OPEN_SECTION}.")
    }
    for name in sorted(passed_through):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    add_mode_flags(parser)
    parser.epilog = f"--{_OPEN_SECTION}.KEY VALUE passes a further key to DeepSpeed's configuration."
    flags = parser.parse_args(arguments)
    if flags.recipe is None:
        parser.error(f"--recipe is required: a YAML file, or one of {', '.join(shipped)}")
    path = shipped.get(flags.recipe, Path(flags.recipe))
    if not path.exists():
        raise InputError(f"--recipe {path}: neither a file nor one of {', '.join(shipped)}")
    from_file = _read_file(path, [key.name for key in keys])
    if "train.epochs" in flags:  # or the recipe's steps would win over the user's epochs
        from_file.pop("train.steps", None)
    if "branch_from" in flags:  # or a branch of a branch would skip as much again
        from_file.pop("skip_steps", None)

    settings = Namespace(train=Namespace())
    for key in keys:
        for source in (from_file, flags):
            if key.name in source:
                settings[key.name] = _normalised(source[key.name], key)
        if key.required and not settings.get(key.name):
            parser.error(f"--{key.name} is required")
    further = {name: value for name, value in from_file.items() if name.startswith(f"{_OPEN_SECTION}.")}
    further |= {name: _scalar(name, flags[name]) for name in sorted(passed_through)}
    with validating(f"recipe {flags.recipe}"):
        recipe = TypeAdapter(schema).validate_python(settings.as_dict() | _nested(further))
    recipe.check()
    return recipe


def _scalar(name: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise InputError(f"--{name}: {text!r} is not a YAML value") from None


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        section = root
        for part in sections:
            if not isinstance(section := section.setdefault(part, {}), dict):
                raise InputError(f"{name}: {part} is given both as a value and as a section")
        if isinstance(value, str) and re.fullmatch(r"[\d.]+e[+-]?\d+", value):  # YAML takes 5e8 for text
            value = float(value)
        section[last] = value
    return root


def _read_file(path: Path, known: list[str]) -> dict[str, Any]:
    settings = dict(dotted(read_yaml(path)))
    if isinstance(version := settings.get("format_version"), int):
        check_version(path, version, RECIPE_VERSION)
    for name, value in settings.items():
        is_section = name == _OPEN_SECTION or any(key.startswith(f"{name}.") for key in known)
        if not (name in known or name.startswith(f"{_OPEN_SECTION}.") or (is_section and value is None)):
            raise InputError(f"{path}: unknown recipe key {name}{did_you_mean(name, known)}")
    return settings


def _normalised(value: Any, key: _Key) -> Any:
    """What pydantic would not convert by itself."""
    if key.is_list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [_normalised_item(item, key) for item in items]
    return _normalised_item(value, key)


def _normalised_item(value: Any, key: _Key) -> Any:
    if not isinstance(value, str | int):
        return value
    if value == "null":
        return None
    if key.is_path:
        return os.path.abspath(str(value))  # noqa: PTH100
    if get_origin(key.type) is Literal:
        return {str(choice): choice for choice in get_args(key.type)}.get(str(value), value)
    return value
