"""A recipe from its defaults, then a YAML file, then dotted flags."""

import importlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter

from pretrain.common import plugins
from pretrain.common.commandline import Parser, flag_groups, split_flag, warn_if_replaced
from pretrain.common.errors import InputError, did_you_mean
from pretrain.common.files import check_version, read_yaml, validating
from pretrain.engine.config import RECIPE_VERSION, dotted, set_dotted
from pretrain.engine.spec import TaskRecipe, TaskSpec
from pretrain.recipes.keys import OPEN_SECTION, RENAMED, Key, keys_of, normalised, show_help

_NUMBER = re.compile(r"\d+(\.?\d*e[+-]?\d+)?")


class Request(NamedTuple):
    """What a `train` command line asks for."""

    spec: TaskSpec
    recipe: TaskRecipe
    flags: frozenset[str]
    """The recipe's keys that were given as flags."""
    options: Any
    """The flags that are no keys, such as --dry-run."""


def shipped_recipes(package: str) -> dict[str, Path]:
    folder = Path(importlib.import_module(package).__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(tasks: TaskSpec | plugins.Table, arguments: Sequence[object]) -> Any:
    """The recipe that `train` would run with these arguments."""
    request = read_request(tasks, list(map(str, arguments)), Parser("train"))
    return request.recipe.resolved(request.flags)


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
            flags.setdefault(RENAMED.get(flag[2:], flag[2:]), []).append(values)
    options = parser.parse_args(own)
    if options.recipe is None and not wants_help:
        parser.error(f"--recipe is required: a YAML file, or one of {_recipe_names(tasks)}")
    path, shipped_by = _find_recipe(options.recipe, tasks) if options.recipe else (None, None)
    from_file = _read_file(path) if path else {}
    peeked = from_file | {name: given[-1][-1] for name, given in flags.items() if given[-1]}
    spec = _choose_task(tasks, peeked.get("task", shipped_by), options.recipe)
    schema = spec.schema.schema_for(peeked)
    keys = {key.name: key for key in keys_of(schema)}
    from_file["task"] = spec.name
    if wants_help:
        choice.help = f"A YAML file, or one of: {_recipe_names(tasks)}. With --help, its keys and values."
        show_help(parser, keys, from_file)

    _check_known(from_file, keys, path)
    if "train.epochs" in flags:  # or the recipe's steps would win over the user's epochs
        from_file.pop("train.steps", None)
    if "branch_from" in flags:  # or a branch of a branch would skip as much again
        from_file.pop("skip_steps", None)
    given = from_file | {name: _flag_value(name, values, keys, parser) for name, values in flags.items()}
    settings = {name: normalised(given[name], key) for name, key in keys.items() if name in given}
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


def _is_passed_through(name: str) -> bool:
    return name.startswith(f"{OPEN_SECTION}.")


def _flag_value(name: str, given: list[list[str]], keys: Mapping[str, Key], parser: Parser) -> Any:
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
        if _is_passed_through(name) and isinstance(value, str) and _NUMBER.fullmatch(value):
            value = int(value) if value.isdecimal() else float(value)  # 0100 and 5e8 are text to YAML
        set_dotted(root, name, value)
    return root


def _read_file(path: Path) -> dict[str, Any]:
    settings = {RENAMED.get(name, name): value for name, value in dotted(read_yaml(path))}
    if isinstance(version := settings.get("format_version"), int):
        check_version(path, version, RECIPE_VERSION)
    return settings


def _check_known(settings: Mapping[str, Any], keys: Mapping[str, Key], path: Path | None) -> None:
    for name, value in settings.items():
        is_section = name == OPEN_SECTION or any(key.startswith(f"{name}.") for key in keys)
        if not (name in keys or _is_passed_through(name) or (is_section and value is None)):
            raise InputError(f"{path}: unknown recipe key {name}{did_you_mean(name, keys)}")
