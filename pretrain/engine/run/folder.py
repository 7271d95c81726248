"""Opening a run's folder: checking that it holds this run, and finding the checkpoint to resume."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import (
    atomic_write,
    check_version,
    read_yaml,
    remove,
    sha256_of,
    visible_entries,
    writing,
)
from pretrain.common.hub import is_cached, is_hub_name, weights_folder
from pretrain.common.migrations import EARLIER_VALUES, RECIPE_VERSION, task_of, with_current_keys
from pretrain.common.tensors import WEIGHTS_FILE
from pretrain.engine.config import dotted
from pretrain.engine.run.checkpoints import (
    CHECKPOINTS_FOLDER,
    RECIPE_FILE,
    BestModel,
    Progress,
    StartModel,
    checkpoint_of,
    damage_in,
    find_checkpoint,
    list_checkpoints,
    move_aside,
    newest_checkpoint,
    read_state,
)
from pretrain.engine.run.status import STOP_FILE, read_status
from pretrain.engine.spec import TaskRecipe

log = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
MODEL_FOLDER = "model"
RUN_KEYS = frozenset({"format_version", "out", "train"})
"""The keys that tell a run's config.yaml from a user's own."""


class Run:
    """A training run: its recipe, its folder, and the checkpoint that it goes on from, if it has one.

    Making one writes nothing, and refuses a folder that holds anything but this very run.
    """

    def __init__(self, recipe: TaskRecipe, user_keys: Collection[str] = ()) -> None:
        """Open the folder. `user_keys` are the keys that the user set, in flags or in their own recipe."""
        self.recipe, self.folder, self.user_keys = recipe, recipe.out, user_keys
        self._dump = partial(TypeAdapter(type(recipe)).dump_python, recipe, mode="json")
        self.settings: dict[str, Any] = self._dump()
        self._published = list_checkpoints(self.folder)
        self.checkpoint, self._damaged = newest_checkpoint(self.folder)
        self._check_folder()
        for damage in self._damaged.values():
            log.warning("%s; going back to %s", damage, self.checkpoint)

        self.branch_point: Path | None = None
        """Another run's checkpoint, until this run has one of its own."""
        if self.checkpoint:
            state = read_state(self.checkpoint)
            self.origins = state.origins
            self._check_origins()
            self.progress = replace(state.progress, best=self.best_if_intact(state.progress.best))
        else:
            self.branch_point = recipe.branch_from and find_checkpoint(recipe.branch_from)
            self.origins = {key: _origin(path) for key, path in self._origin_paths().items() if path}
            self.progress = self._start()

    @property
    def first_step(self) -> int:
        return self.progress.step + 1

    def fixed_settings(self) -> dict[str, Any]:
        return without_free_keys(self.recipe, self.settings)

    def check_data(self, fingerprints: Mapping[str, str]) -> None:
        """Refuse to resume on other data than the checkpoint was trained on."""
        saved = read_state(self.checkpoint).fingerprints if self.checkpoint else fingerprints
        for key in dict.fromkeys([*fingerprints, *saved]):
            if saved.get(key) != fingerprints.get(key):
                raise InputError(
                    f"{self.checkpoint}: was trained on other data than {key} holds now; choose another --out"
                )

    def check_unchanged(self) -> None:
        """Raise if another job wrote a checkpoint since this one looked. Call it on taking the lease."""
        if list_checkpoints(self.folder) != self._published:
            raise InputError(f"{self.folder}: another job wrote a checkpoint while this one was starting")

    def best_if_intact(self, best: BestModel | None) -> BestModel | None:
        """Return `best`, unless its checkpoint is damaged."""
        if best and (damage := damage_in(checkpoint_of(self.folder, best.step), model_only=True)):
            log.warning("%s; the best model so far is lost, so the choice is among the later ones", damage)
            return None
        return best

    def tidy(self) -> None:
        """Drop what a kill left unfinished, set damaged checkpoints aside, and record the recipe."""
        for leftover in self.folder.glob(f"{CHECKPOINTS_FOLDER}/.step-*"):
            remove(leftover)
        for checkpoint in self._damaged:
            move_aside(checkpoint)
        with writing(self.folder / CONFIG_FILE), atomic_write(self.folder / CONFIG_FILE) as temporary:
            temporary.write_bytes(self.recipe_file())

    def recipe_file(self) -> bytes:
        return yaml.safe_dump(self.settings, sort_keys=False).encode()

    def _start(self) -> Progress:
        if not self.branch_point:
            return Progress()
        theirs = read_state(self.branch_point).progress
        skipped = self.recipe.skip_steps * self.recipe.train.batch_size
        return Progress(theirs.step, theirs.position + skipped, theirs.updates)

    def _origin_paths(self) -> dict[str, Path | None]:
        return {key: getattr(self.recipe, key, None) for key in self.recipe.origin_keys}

    def _check_origins(self) -> None:
        """Refuse another start model. A resume does not read it, so it may have moved or gone."""
        for key, path in self._origin_paths().items():
            before, now = self.origins.get(key), _origin(path) if path else None
            if before and now and now.sha256 == before.sha256:
                self.origins[key] = now
            elif before and now and not now.sha256:
                log.info("%s holds no model any more; a resume does not need it", path)
            elif (before and before.path) != (now and now.path):
                raise self._changed(key, before and before.path, path)
            elif now and now.sha256:
                log.warning("%s has changed since this run started from it, and is not read again", path)

    def _check_folder(self) -> None:
        config, metrics = self.folder / CONFIG_FILE, self.folder / METRICS_FILE
        entries = [entry for entry in visible_entries(self.folder) if entry.name != STOP_FILE]
        if not entries:
            return
        if not (earlier := stored_settings(self.folder)):
            raise InputError(
                f"{self.folder}: is not empty (it holds {entries[0].name}); choose another --out"
            )
        check_version(config, earlier["format_version"], RECIPE_VERSION)
        if not self.checkpoint:
            if self.folder / MODEL_FOLDER in entries:
                raise InputError(
                    f"{self.folder}: holds a model but no checkpoint to resume; choose another --out"
                )
            if (status := read_status(self.folder)) and status.checkpoint_step is not None:
                raise InputError(
                    f"{self.folder}: had reached step {status.checkpoint_step}, but its checkpoints are gone;"
                    " restore one, or start again with another --out"
                )
            if not (metrics.exists() and metrics.stat().st_size):
                return  # an attempt that never took a step, so other settings lose nothing

        # Anyone may have edited config.yaml, but a checkpoint's recipe has a checksum.
        self._check_settings(read_yaml(self.checkpoint / RECIPE_FILE) if self.checkpoint else earlier)

    def _check_settings(self, earlier: dict[str, Any]) -> None:
        now = self.fixed_settings()
        before = without_free_keys(self.recipe, {"task": task_of(earlier)} | earlier)
        before = {key: value for key, value in EARLIER_VALUES.items() if key in now} | before
        # Any other key that the earlier release lacked may be at its default, which keeps the behaviour.
        for key in [*before, *without_free_keys(self.recipe, self._dump(exclude_defaults=True))]:
            if now.get(key) != before.get(key):
                raise self._changed(key, before.get(key), now.get(key))

    def _changed(self, key: str, before: object, now: object) -> InputError:
        return InputError(
            f"{self.folder}: holds a run with {key} = {before}, not {now};"
            " resume with the same settings, or choose another --out and perhaps --branch_from"
        )


def stored_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`. Empty if it has no config.yaml, or one that no run wrote."""
    settings = read_yaml(path) if (path := folder / CONFIG_FILE).exists() else {}
    return settings if settings.keys() >= RUN_KEYS else {}


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a run's metrics.jsonl, if it has one. Any other line is passed over."""
    with suppress(OSError), (folder / METRICS_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def without_free_keys(recipe: TaskRecipe, settings: dict[str, Any]) -> dict[str, Any]:
    """The dotted settings that may not differ between the attempts of a run."""
    free = recipe.free_keys | set(recipe.origin_keys)
    return {
        key: value
        for key, value in with_current_keys(dict(dotted(settings))).items()
        if not any(fnmatchcase(key, pattern) for pattern in free)
    }


def _origin(folder: Path) -> StartModel:
    is_from_hub = is_hub_name(folder) and is_cached(str(folder), WEIGHTS_FILE)
    weights = (weights_folder(str(folder), [WEIGHTS_FILE]) if is_from_hub else folder) / WEIGHTS_FILE
    sha256 = sha256_of(weights) if weights.exists() else ""  # the task names a missing one
    return StartModel(str(folder), sha256)
