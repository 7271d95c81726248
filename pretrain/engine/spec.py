"""The declaration of a task, which the `train` command reads before it imports torch."""

import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pretrain.common.migrations import rules_of
from pretrain.engine.config import RunRecipe

if TYPE_CHECKING:
    from pretrain.engine.task import Task


@dataclass(kw_only=True)
class TaskRecipe(RunRecipe):
    """The base of each task's recipe: a dataclass whose fields are the YAML keys and the dotted flags."""

    task: str
    """What is trained. By default the task that ships the recipe."""

    @classmethod
    def schema_for(cls, settings: Mapping[str, Any]) -> type[Self]:
        """The subclass that has all the keys, where some of the dotted `settings` decide the others."""
        return cls

    def resolved(self, flags: Collection[str]) -> Self:
        """The recipe as the run records it, with what its files dictate. `flags` were given by hand."""
        return self


@dataclass(frozen=True)
class TaskSpec:
    """A kind of training, such as pretraining or VQA. Its functions are named, and imported on use."""

    name: str
    """The `task` of its recipes and runs, and the `kind` of its models."""
    recipes: str
    """The package that holds its shipped YAML recipes."""
    schema: type[TaskRecipe]
    build: str
    """`module:function`, which takes the recipe and the `Run`, and returns the `Task`."""
    commands: Mapping[str, str] = field(default_factory=dict)
    """For `evaluate`, `predict` or `ask`, the `module:function` that takes its name and its arguments."""

    def build_task(self, recipe: RunRecipe, run: object) -> "Task":
        with rules_of(recipe.format_version):
            return pkgutil.resolve_name(self.build)(recipe, run)
