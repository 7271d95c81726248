"""Reading a recipe: its defaults, then a YAML file and those that it extends, then dotted flags."""

import importlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter

from pretrain.common import plugins
from pretrain.common.commandline import Parser, flag_groups, split_flag, warn_if_replaced
from pretrain.common.errors import InputError, did_you_mean
from pretrain.common.files import check_version, read_yaml, validating
from pretrain.common.migrations import EARLIER_VALUES, RECIPE_VERSION, rules_of, with_current_keys
from pretrain.engine.config import dotted, set_dotted
from pretrain.engine.run.checkpoints import RECIPE_FILE, list_checkpoints
from pretrain.engine.spec import TaskRecipe, TaskSpec
from pretrain.recipes.keys import MANDATORY, OPEN_SECTION, Key, keys_of, normalised, show_help
from pretrain.recipes.schema import PRETRAINING

_MAX_EXTENDED = 8
_VOIDED_BY = {"train.epochs": "train.steps", "branch_from": "skip_steps"}
_NUMBER = re.compile(r"\d+(\.?\d*e[+-]?\d+)?")


class Request(NamedTuple):
    """A parsed `train` command line."""

    spec: TaskSpec
    recipe: TaskRecipe
    flags: frozenset[str]
    """The recipe's keys that were given as flags."""
    user_keys: frozenset[str]
    """The keys that the user set: the flags, and those of the user's own YAML files."""
    options: Any
    """The flags that are no keys, such as --dry-run."""

    def resolved_recipe(self) -> Any:
        """The recipe as the run records it, with the settings that its start model dictates."""
        with rules_of(self.recipe.format_version):
            return self.recipe.resolved(self.flags)


class _Layer(NamedTuple):
    """The dotted settings of one YAML file, and the task that ships it, if one does."""

    path: Path
    settings: dict[str, Any]
    shipped_by: str | None


def shipped_recipes(package: str) -> dict[str, Path]:
    folder = Path(importlib.import_module(package).__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_recipe(tasks: TaskSpec | plugins.Table, arguments: Sequence[object]) -> Any:
    """The recipe that `train` would run with these arguments."""
    return read_request(tasks, list(map(str, arguments)), Parser("train")).resolved_recipe()


def read_request(tasks: TaskSpec | plugins.Table, arguments: list[str], parser: Parser) -> Request:
    """Parse a `train` command line. Any flag that `parser` lacks is a key of the recipe."""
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
    layers = _read_layers(options.recipe, tasks) if options.recipe else []
    from_file: dict[str, Any] = {}
    for layer in layers:
        from_file = _overridden(from_file, layer.settings)
    peeked = from_file | {name: given[-1][-1] for name, given in flags.items() if given[-1]}
    spec = _choose_task(tasks, peeked.get("task"), options.recipe)
    schema = spec.schema.schema_for(peeked)
    keys = {key.name: key for key in keys_of(schema)}
    from_file["task"] = spec.name
    if wants_help:
        choice.help = f"A YAML file, or one of: {_recipe_names(tasks)}. With --help, its keys and values."
        show_help(parser, keys, from_file)

    for layer in layers:
        _check_known(layer.settings, keys, layer.path)
    typed = {name: _flag_value(name, values, keys, parser) for name, values in flags.items()}
    user_keys = frozenset(flags).union(*(layer.settings for layer in layers if not layer.shipped_by))
    given = _overridden(from_file, typed)
    given |= _settings_as_begun(given, keys.keys() - user_keys)
    for name in (name for name, value in given.items() if value == MANDATORY):
        advice = "; give `none` to go without" * (name in keys and keys[name].is_list)
        parser.error(f"the recipe {options.recipe} requires --{name}{advice}")
    settings = {name: normalised(given[name], key) for name, key in keys.items() if name in given}
    for name, key in keys.items():
        if key.required and settings.get(name) in (None, "", []):
            parser.error(f"--{name} is required")
    settings |= {name: value for name, value in given.items() if _is_passed_through(name)}
    with validating(f"recipe {options.recipe}"):
        recipe = TypeAdapter(schema).validate_python({"train": {}} | _nested(settings))
    recipe.check()
    return Request(spec, recipe, frozenset(flags), user_keys, options)


def _overridden(settings: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Put `later` on top of `settings`. Later epochs void steps, and a later branch voids `skip_steps`."""
    void = {_VOIDED_BY.get(name) for name, value in later.items() if value is not None}
    return {name: value for name, value in settings.items() if name not in void} | dict(later)


def _settings_as_begun(given: Mapping[str, Any], open_keys: Set[str]) -> dict[str, Any]:
    """The settings that a resume or a branch takes from its checkpoint, among `open_keys`."""
    own = list_checkpoints(Path(str(given.get("out"))))
    for checkpoint in own[::-1] or [Path(str(path)) for path in [given.get("branch_from")] if path]:
        with suppress(InputError):  # the run reports a damaged checkpoint
            stored = EARLIER_VALUES | _read_file(checkpoint / RECIPE_FILE)
            kept = open_keys & {*EARLIER_VALUES, *(key for key in stored if given.get(key) == MANDATORY)}
            version = stored.get("format_version", 1) if own else RECIPE_VERSION
            return {key: stored[key] for key in kept} | {"format_version": version}
    return {"format_version": RECIPE_VERSION}


def _specs(tasks: TaskSpec | plugins.Table) -> Iterator[TaskSpec]:
    """Load the tasks one at a time, so that a built-in recipe imports no plug-in."""
    if isinstance(tasks, TaskSpec):
        return iter([tasks])
    return (plugins.load("task", name, tasks) for name in tasks)


def _recipe_names(tasks: TaskSpec | plugins.Table) -> str:
    return ", ".join(name for spec in _specs(tasks) for name in shipped_recipes(spec.recipes))


def _find_recipe(name: str, tasks: TaskSpec | plugins.Table, parent: Path | None) -> tuple[Path, str | None]:
    """The file of a recipe, and the task that ships it. `parent` is the file that extends it, if any."""
    if os.sep not in name and not name.endswith((".yaml", ".yml")):
        for spec in chain(_specs(tasks), [PRETRAINING] if parent else []):
            if path := shipped_recipes(spec.recipes).get(name):
                return path, spec.name
    if not (path := parent.parent / name if parent else Path(name)).exists():
        place = f"{parent}: extends" if parent else "--recipe"
        raise InputError(f"{place} {name}: neither a file nor one of {_recipe_names(tasks)}")
    return path, None


def _read_layers(name: str, tasks: TaskSpec | plugins.Table, parents: Sequence[Path] = ()) -> list[_Layer]:
    """The recipe `name`, after those that it extends. Within a section, `extends` takes only that section."""
    path, shipped_by = _find_recipe(name, tasks, parents[-1] if parents else None)
    if any(map(path.samefile, parents)) or len(parents) > _MAX_EXTENDED:
        raise InputError(f"{parents[-1]}: extends {name} in a circle, or more than {_MAX_EXTENDED} deep")
    settings, layers = ({"task": shipped_by} if shipped_by else {}) | _read_file(path), []
    for key in sorted((key for key in settings if key.rpartition(".")[2] == "extends"), key=len):
        for layer in _read_layers(str(settings.pop(key)), tasks, [*parents, path]):
            section = key.removesuffix("extends")
            taken = {name: value for name, value in layer.settings.items() if name.startswith(section)}
            layers.append(layer._replace(settings=taken))
    return [*layers, _Layer(path, settings, shipped_by)]


def _choose_task(tasks: TaskSpec | plugins.Table, name: object, recipe: str | None) -> TaskSpec:
    if not isinstance(tasks, TaskSpec):
        return plugins.load("task", str(name or next(iter(tasks))), tasks, recipe and f"recipe {recipe}")
    if name and name != tasks.name:
        raise InputError(f"recipe {recipe}: is for the task {name}, but this command trains {tasks.name}")
    return tasks


def _is_passed_through(name: str) -> bool:
    return name.startswith(f"{OPEN_SECTION}.")


def _flag_value(name: str, given: list[list[str]], keys: Mapping[str, Key], parser: Parser) -> Any:
    """A flag's value, from the words after each of its uses. Their types are left to pydantic."""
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
    settings = with_current_keys(dict(dotted(read_yaml(path))))
    if isinstance(version := settings.get("format_version"), int):
        check_version(path, version, RECIPE_VERSION)
    return settings


def _check_known(settings: Mapping[str, Any], keys: Mapping[str, Key], path: Path) -> None:
    for name, value in settings.items():
        is_section = name == OPEN_SECTION or any(key.startswith(f"{name}.") for key in keys)
        if not (name in keys or _is_passed_through(name) or (is_section and value is None)):
            raise InputError(f"{path}: unknown recipe key {name}{did_you_mean(name, keys)}")
