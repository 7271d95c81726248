"""Finding tasks, objectives, extractors and VQA models by name. See docs/extending.md."""

import logging
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any

from pretrain.common.errors import CommandError, InputError

Table = Mapping[str, str]
"""For each name, the `module:object` behind it. Stored files hold only names, so they choose no code."""


def with_plugins(group: str, built_in: Table) -> Table:
    """Add the entry points of `scenevil.<group>` to `built_in`. They cannot replace a built-in name."""
    plugins = {point.name: point.value for point in entry_points(group=f"scenevil.{group}")}
    return {**built_in, **{name: plugins[name] for name in sorted(plugins.keys() - built_in.keys())}}


def load(what: str, name: str, table: Table, source: object = None) -> Any:
    """Import the `what`, such as "task", that is called `name` in the file or folder `source`."""
    if name not in table:
        raise InputError(
            f"{f'{source}: ' if source else ''}the {what} {name!r} is neither built in nor from an installed"
            f" plug-in; install the plug-in that has it (installed: {', '.join(table) or 'none'})"
        )
    _share_log_with(re.split("[.:]", table[name])[0])
    try:
        return pkgutil.resolve_name(table[name])
    except (ImportError, AttributeError) as error:
        raise CommandError(f"the {what} {name!r} cannot be imported from {table[name]}: {error}") from error


def lazy_exports(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports each name on first use, as torch is slow."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{package}.{modules[name]}:{name}")

    return find


def _share_log_with(package: str) -> None:
    """Make a plug-in's log lines show like our own, and on the main rank only."""
    ours, theirs = logging.getLogger("pretrain"), logging.getLogger(package)
    if ours.handlers and not theirs.handlers:
        theirs.handlers, theirs.propagate = ours.handlers, False
        theirs.setLevel(ours.level)
