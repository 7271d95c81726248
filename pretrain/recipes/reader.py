"""A recipe from its defaults, then a YAML file, then dotted flags."""

import dataclasses
import importlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

import docstring_parser
import yaml
from pydantic import TypeAdapter

from pretrain import plugins
from pretrain.commandline import Parser, as_flag_value, flag_groups, split_flag, warn_if_replaced
from pretrain.engine.config import RECIPE_VERSION, dotted
from pretrain.engine.spec import TaskRecipe, TaskSpec
from pretrain.errors import InputError, did_you_mean
from pretrain.files import check_version, read_yaml, validating

_OPEN_SECTION = "deepspeed"  # its keys are DeepSpeed's to know


class Request(NamedTuple):
    """What a `train` command line asks for."""

    spec: TaskSpec
    recipe: TaskRecipe
    flags: frozenset[str]
    """The recipe's keys that were given as flags."""
    options: Any
    """The flags that are no keys, such as --dry-run."""


class _Key(NamedTuple):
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


def _keys(section: Any, prefix: str = "") -> Iterator[_Key]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        elif prefix + field.name != _OPEN_SECTION:
            default = field.default_factory() if callable(field.default_factory) else field.default
            yield _Key(prefix + field.name, field.type, default is dataclasses.MISSING, default, section)


def shipped_recipes(package: str) -> dict[str, Path]:
    folder = Path(importlib.import_module(package).__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(tasks: TaskSpec | plugins.Table, arguments: Sequence[object]) -> Any:
    """The recipe that `train` would run with these arguments."""
    request = read_request(tasks, list(map(str, arguments)), Parser("train"))
    return request.recipe.settled(request.flags)


def read_request(tasks: TaskSpec | plugins.Table, arguments: list[str], parser: Parser) -> Request:
    """Any flag that `parser` lacks is a key of the recipe. Relative paths count from the working folder."""
    choice = parser.add_argument("--recipe")
    wants_help = bool({"-h", "--help"} & set(arguments))
    own, *groups = flag_groups([argument for argument in arguments if argument not in ("-h", "--help")])
    flags: dict[str, list[list[str]]] = {}
    for group in groups:
        flag, values = split_flag(group)
        if flag in parser._option_string_actions:
            own += group
        else:
            flags.setdefault(flag[2:], []).append(values)
    options = parser.parse_args(own)
    if options.recipe is None and not wants_help:
        parser.error(f"--recipe is required: a YAML file, or one of {_recipe_names(tasks)}")
    path, shipped_by = _find_recipe(options.recipe, tasks) if options.recipe else (None, None)
    from_file = _read_file(path) if path else {}
    peeked = from_file | {name: given[-1][-1] for name, given in flags.items() if given[-1]}
    spec = _choose_task(tasks, peeked.get("task", shipped_by), options.recipe)
    schema = spec.schema.schema_for(peeked)
    keys = {key.name: key for key in _keys(schema)}
    from_file["task"] = spec.name
    if wants_help:
        choice.help = f"A YAML file, or one of: {_recipe_names(tasks)}. With --help, its keys and values."
        _show_help(parser, keys, from_file)

    _check_known(from_file, keys, path)
    if "train.epochs" in flags:  # or the recipe's steps would win over the user's epochs
        from_file.pop("train.steps", None)
    if "branch_from" in flags:  # or a branch of a branch would skip as much again
        from_file.pop("skip_steps", None)
    given = from_file | {name: _flag_value(name, values, keys, parser) for name, values in flags.items()}
    settings = {name: _normalised(given[name], key) for name, key in keys.items() if name in given}
    for name, key in keys.items():
        if key.required and settings.get(name) in (None, "", []):
            parser.error(f"--{name} is required")
    settings |= {name: value for name, value in given.items() if _is_passed_through(name)}
    with validating(f"recipe {options.recipe}"):
        recipe = TypeAdapter(schema).validate_python({"train": {}} | _nested(settings))
    recipe.check()
    return Request(spec, recipe, frozenset(flags), options)


def _specs(tasks: TaskSpec | plugins.Table) -> Iterator[TaskSpec]:
    """One at a time, so that a built-in recipe imports no plug-in."""
    if isinstance(tasks, TaskSpec):
        return iter([tasks])
    return (plugins.load("task", name, tasks) for name in tasks)


def _recipe_names(tasks: TaskSpec | plugins.Table) -> str:
    return ", ".join(name for spec in _specs(tasks) for name in shipped_recipes(spec.recipes))


def _find_recipe(name: str, tasks: TaskSpec | plugins.Table) -> tuple[Path, str | None]:
    """The file, and the task that ships it, if one does."""
    if os.sep not in name and not name.endswith((".yaml", ".yml")):
        for spec in _specs(tasks):
            if path := shipped_recipes(spec.recipes).get(name):
                return path, spec.name
    if not Path(name).exists():
        raise InputError(f"--recipe {name}: neither a file nor one of {_recipe_names(tasks)}")
    return Path(name), None


def _choose_task(tasks: TaskSpec | plugins.Table, name: object, recipe: str | None) -> TaskSpec:
    if not isinstance(tasks, TaskSpec):
        return plugins.load("task", str(name or next(iter(tasks))), tasks, recipe and f"recipe {recipe}")
    if name and name != tasks.name:
        raise InputError(f"recipe {recipe}: is for the task {name}, but this command trains {tasks.name}")
    return tasks


def _show_help(parser: Parser, keys: Mapping[str, _Key], from_file: Mapping[str, Any]) -> NoReturn:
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
        notes.append("(required)" if value is dataclasses.MISSING else f"(default: {shown})")
        parser.add_argument(
            f"--{key.name}",
            nargs="*" if key.is_list else None,
            metavar="PATH" if key.is_path else "VALUE",
            help=" ".join(filter(None, notes)).replace("%", "%%"),
        )
    parser.epilog = f"--{_OPEN_SECTION}.KEY VALUE passes a further key to DeepSpeed's configuration."
    parser.print_help()
    parser.exit()


@cache
def _attributes(section: type) -> list[docstring_parser.DocstringParam]:
    return docstring_parser.parse_from_object(section).params


def _is_passed_through(name: str) -> bool:
    return name.startswith(f"{_OPEN_SECTION}.")


def _flag_value(name: str, given: list[list[str]], keys: Mapping[str, _Key], parser: Parser) -> Any:
    """`given` has the words after each use of the flag. Their types are left to pydantic."""
    if name in keys and keys[name].is_list:
        return [value for values in given for value in values]
    if name not in keys and not _is_passed_through(name):
        known = [*(f"--{key}" for key in keys), *parser._option_string_actions]
        raise InputError(f"unknown key --{name}{did_you_mean(f'--{name}', known)}")
    for values in given:
        if not values:
            parser.error(f"--{name} needs a value")
        if values[1:]:
            parser.error(f"unrecognized arguments: {' '.join(values[1:])}; --{name} takes one value")
    for earlier, later in pairwise(given):
        warn_if_replaced(f"--{name}", earlier, later)
    return given[-1][0] if name in keys else _scalar(name, given[-1][0])


def _scalar(name: str, text: str) -> Any:
    try:
        return text if text.isdecimal() else yaml.safe_load(text)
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
        if (
            _is_passed_through(name)
            and isinstance(value, str)
            and re.fullmatch(r"\d+(\.?\d*e[+-]?\d+)?", value)
        ):
            value = int(value) if value.isdecimal() else float(value)  # 0100 and 5e8 are text to YAML
        section[last] = value
    return root


def _read_file(path: Path) -> dict[str, Any]:
    settings = dict(dotted(read_yaml(path)))
    if isinstance(version := settings.get("format_version"), int):
        check_version(path, version, RECIPE_VERSION)
    return settings


def _check_known(settings: Mapping[str, Any], keys: Mapping[str, _Key], path: Path | None) -> None:
    for name, value in settings.items():
        is_section = name == _OPEN_SECTION or any(key.startswith(f"{name}.") for key in keys)
        if not (name in keys or _is_passed_through(name) or (is_section and value is None)):
            raise InputError(f"{path}: unknown recipe key {name}{did_you_mean(name, keys)}")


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
