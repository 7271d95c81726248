"""Migrations, which let this release open the runs of earlier ones and resume each as it began.

A run keeps, for life, the recipe version that it began under. While its task is built, `is_legacy_run`
tells a changed default to keep its earlier behaviour, and `refuse` turns a newer refusal into a warning.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pretrain.common.errors import InputError

log = logging.getLogger(__name__)

RECIPE_VERSION = 2

RENAMED_KEYS = {"train.max_barren_lives": "train.max_failed_attempts"}

EARLIER_VALUES: dict[str, Any] = {
    "objectives.weights.contrastive": 0.0,
    "data.lanes": 1,
    "train.compile": "never",
}
"""Keys whose default or shipped value has changed, and what each means in a stored recipe that lacks it.
A resume or a branch takes them from the checkpoint, unless they are given by hand."""

_version = ContextVar("recipe_version", default=RECIPE_VERSION)


@contextmanager
def rules_of(recipe_version: int) -> Iterator[None]:
    """Apply the defaults and refusals of the release that wrote recipes of this version."""
    token = _version.set(recipe_version)
    try:
        yield
    finally:
        _version.reset(token)


def is_legacy_run() -> bool:
    """Whether the task being built resumes a run that began under release 0.1."""
    return _version.get() < 2


def refuse(message: str) -> None:
    """Raise `InputError`, unless that would strand a run whose release accepted this input."""
    if not is_legacy_run():
        raise InputError(message)
    log.warning("%s (a new run would be refused; this one resumes as it began)", message)


def with_current_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted settings of a stored recipe, under today's names."""
    return {RENAMED_KEYS.get(key, key): value for key, value in settings.items()}


def task_of(recipe: Mapping[str, Any]) -> str:
    """The task of a stored recipe. The first runs did not record it, but their three tasks differ in keys."""
    guess = "pretraining" if "objectives" in recipe else "vqa" if "architecture" in recipe else "detector"
    return str(recipe.get("task", guess))
