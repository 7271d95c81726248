"""A copy of a run in a bucket, from which it resumes when its folder is gone.

The copy has the folder's layout. A checkpoint's `state.json` is uploaded last and deleted first, so only a
whole checkpoint has one.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from pretrain.common.errors import CommandError, InputError, first_line
from pretrain.common.files import atomic_write, check_version, make_folder, read_yaml, visible_entries
from pretrain.engine.run import checkpoints
from pretrain.engine.run.checkpoints import (
    CHECKPOINTS_FOLDER,
    STATE_FILE,
    Progress,
    TrainingState,
    checkpoint_of,
)
from pretrain.engine.run.folder import (
    CONFIG_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
    RUN_KEYS,
    stored_settings,
    without_free_keys,
)
from pretrain.engine.run.lease import owned
from pretrain.engine.run.status import STATUS_FILE, STOP_FILE
from pretrain.engine.spec import TaskRecipe
from pretrain.shards.storage.bucket import Bucket, RemoteFile

log = logging.getLogger(__name__)

REQUEST_PATIENCE_SECONDS = 20.0
RETRY_SECONDS = 15.0
FINAL_PATIENCE_SECONDS = 240.0
"""How long a run that has taken its last step waits for a mirror that is down."""

_RECORDS = re.compile(rf"{CONFIG_FILE}|{METRICS_FILE}|wandb-id\.txt|damaged/[\w-]+\.txt")
_CHECKPOINT_FILE = re.compile(rf"{CHECKPOINTS_FOLDER}/step-(\d+)/(\w[^/]*)")


class _BehindError(CommandError):
    """The mirror has a later checkpoint than the folder."""


class Mirror:
    """Keeps `train.mirror`, if the recipe has one, up to date from a background thread of the main rank."""

    def __init__(self, recipe: TaskRecipe) -> None:
        self._recipe, self._folder = recipe, recipe.out
        self.in_use: list[Path] = []
        """The checkpoints that are being uploaded, which must not be deleted meanwhile."""
        self._wake = threading.Event()
        self._is_open = self._with_model = False
        self._failure: CommandError | None = None
        self._asked_at = self._failed_at = 0.0
        self._answered: float | None = None
        """The `_asked_at` of the last `update` that is done."""

    @property
    def _bucket(self) -> Bucket:
        assert self._recipe.train.mirror
        return Bucket(self._recipe.train.mirror, REQUEST_PATIENCE_SECONDS)

    @property
    def is_ahead(self) -> bool:
        """Whether this attempt repeats steps that the mirror has, so that `update` raises."""
        return isinstance(self._failure, _BehindError)

    def restore(self, *, dry_run: bool = False) -> Progress | None:
        """Fetch the mirror's newest checkpoint if it is ahead of the folder, and return its progress."""
        entries = [entry.name for entry in visible_entries(self._folder) if entry.name != STOP_FILE]
        if entries and not stored_settings(self._folder):  # no run's folder, which `Run` refuses
            return None
        files, states = self._unless_down(self._list) or ({}, {})
        own, _ = checkpoints.newest_checkpoint(self._folder, may_be_damaged=True)
        later = [step for step in sorted(states) if not own or step > checkpoints.step_of(own)]
        if not later:
            return None
        log.info("%s is at step %d, so the run goes on from there", self._bucket, later[-1])
        if not dry_run:
            damaged = self._fetch(later, files, states)
            if len(damaged) == len(later) and not own:
                raise InputError(f"{self._bucket}: every checkpoint is damaged; choose another train.mirror")
            # Or they would count as whole, push out sound ones, and never be uploaded anew.
            self._unless_down(lambda: self._bucket.delete(damaged))
        return states[later[-1]].progress

    def start(self) -> None:
        """Refuse a mirror that may not be written, and begin to upload."""
        if self._recipe.train.mirror:
            if self._unless_down(self._list):
                self._unless_down(lambda: self._upload([self._folder / CONFIG_FILE]))
            self._is_open = True
            threading.Thread(target=self._work, daemon=True).start()

    def update(self, *, with_model: bool = False) -> None:
        """Have what is new in the folder uploaded soon. Raises only if the run should not go on from here."""
        if isinstance(failure := self._failure, _BehindError):
            raise failure
        self._with_model = with_model  # first, as the thread reads it last
        self._asked_at = time.monotonic()
        self._wake.set()

    def is_up_to_date(self) -> bool:
        """Whether the last `update` is done. Raises once that is hopeless."""
        if not self._is_open or self._answered == self._asked_at:
            return True
        failure = self._failure
        is_worth_waiting = self._with_model and type(failure) is CommandError
        if failure and self._failed_at > self._asked_at + FINAL_PATIENCE_SECONDS * is_worth_waiting:
            raise CommandError(f"{failure}; the same command tries the mirror again")
        return False

    def close(self) -> None:
        """Upload how the attempt ended, if the mirror is up, and stop."""
        self._is_open = False
        self._wake.set()
        if self._answered == self._asked_at:
            with suppress(CommandError):
                self._upload([self._folder / STATUS_FILE])

    def _work(self) -> None:
        while self._is_open:
            try:
                if (asked_at := self._asked_at) != self._answered:
                    self._synchronize()
                self._failure, self._answered = None, asked_at
            except Exception as error:  # without this thread, the run's end would wait for ever
                failure = error if isinstance(error, CommandError) else CommandError(first_line(error))
                if not self._failure:
                    log.warning("%s; training goes on, and the mirror is tried again", failure)
                self._failure, self._failed_at = failure, time.monotonic()
            self.in_use = []
            self._wake.wait(RETRY_SECONDS if self._failure else None)
            self._wake.clear()

    def _synchronize(self) -> None:
        with_model, (files, theirs) = self._with_model, self._list()
        self.in_use = checkpoints.list_checkpoints(self._folder)
        ours = checkpoints.read_states(self._folder)
        if max(theirs, default=0) > max(ours, default=0):  # so it was down as this attempt began
            raise _BehindError(f"{self._bucket} is at step {max(theirs)}, ahead of this attempt; run again")
        new = [step for step in checkpoints.steps_to_keep(ours, 1) if ours[step] != theirs.get(step)]
        self.in_use = [checkpoint_of(self._folder, step) for step in new]

        everything = (*self._folder.glob("*"), *self._folder.glob("damaged/*"))
        records = [path for path in everything if _RECORDS.fullmatch(self._name(path))]
        self._upload(records)  # first, so that the metrics cover every checkpoint
        for step, checkpoint in zip(new, self.in_use, strict=True):
            self._upload_folder(checkpoint, last=STATE_FILE)
            theirs[step] = checkpoints.read_state(checkpoint)  # raises if it was deleted meanwhile
            log.info("uploaded %s", self._bucket.url / self._name(checkpoint))
        if with_model:
            self._upload_folder(self._folder / MODEL_FOLDER, last="config.json")
        self._upload([self._folder / STATUS_FILE])

        kept = checkpoints.steps_to_keep(theirs, self._recipe.train.keep_checkpoints)
        old = [name for step, name in _checkpoint_files(files) if step not in kept]
        self._bucket.delete([name for name in old if name.endswith(f"/{STATE_FILE}")])
        self._bucket.delete(old)

    def _list(self) -> tuple[dict[str, RemoteFile], dict[int, TrainingState]]:
        """The mirror's files and whole checkpoints. Raises if it holds anything but this run."""
        files, states = self._bucket.files(), {}
        if files and not self._holds_a_run(files):
            raise InputError(
                f"{self._bucket}: is not empty (it holds {min(files)}); choose another train.mirror"
            )
        markers = {step: name for step, name in _checkpoint_files(files) if name.endswith(f"/{STATE_FILE}")}
        for (step, name), content in zip(markers.items(), self._bucket.read(markers.values()), strict=True):
            if version := re.search(rb'"format_version": (\d+)', content):  # or it would be pruned as damaged
                check_version(self._bucket.url / name, int(version[1]), checkpoints.FORMAT_VERSION)
            with suppress(ValidationError):
                states[step] = TypeAdapter(TrainingState).validate_json(content)
        if states:
            self._check_same_run(markers[max(states)].replace(STATE_FILE, checkpoints.RECIPE_FILE), states)
        return files, states

    def _holds_a_run(self, files: dict[str, RemoteFile]) -> bool:
        """Whether a run wrote these files, and has left no model there without a checkpoint."""
        if _checkpoint_files(files):
            return CONFIG_FILE in files
        if CONFIG_FILE not in files or any(name.startswith(f"{MODEL_FOLDER}/") for name in files):
            return False
        return self._read_settings(CONFIG_FILE).keys() >= RUN_KEYS

    def _check_same_run(self, recipe_name: str, states: dict[int, TrainingState]) -> None:
        if (self._folder / CONFIG_FILE).exists():
            settings = read_yaml(self._folder / CONFIG_FILE)
        else:  # the other sections may depend on the checkpoint that is yet to be fetched
            recipe = TypeAdapter(type(self._recipe)).dump_python(self._recipe, mode="json")
            settings = {section: recipe[section] for section in ("train", "optimizer")}
        ours = self._identity(settings, checkpoints.read_states(self._folder))
        theirs = self._identity(self._read_settings(recipe_name), states)
        if key := next((key for key in ours if theirs.get(key, ours[key]) != ours[key]), None):
            raise InputError(
                f"{self._bucket}: holds a run that differs from {self._folder} in {key};"
                " choose another train.mirror"
            )

    def _read_settings(self, name: str) -> dict[str, Any]:
        with suppress(yaml.YAMLError):  # a checkpoint's damage shows when it is fetched
            if isinstance(settings := yaml.safe_load(self._bucket.read([name])[0]), dict):
                return settings
        return {}

    def _identity(self, settings: dict[str, Any], states: dict[int, TrainingState]) -> dict[str, Any]:
        """What tells one run from another: its fixed settings, its data and the models it started from."""
        identity = without_free_keys(self._recipe, settings)
        if states:
            newest = states[max(states)]
            origins = {key: origin.sha256 for key, origin in newest.origins.items()}
            identity |= newest.fingerprints | dict.fromkeys(self._recipe.origin_keys) | origins
        return identity

    def _fetch(
        self, steps: list[int], files: dict[str, RemoteFile], states: dict[int, TrainingState]
    ) -> list[str]:
        """Fetch the records, and the last whole checkpoint of `steps`. Returns the damaged ones' markers."""
        with owned(self._folder):
            for name in sorted(filter(_RECORDS.fullmatch, files)):
                make_folder((self._folder / name).parent)
                with atomic_write(self._folder / name) as temporary:
                    files[name].download(temporary)
            damaged = []
            for step in reversed(steps):
                if (best := states[step].progress.best) and best.step in states.keys() - {step}:
                    self._download(best.step, files)
                if self._download(step, files):
                    break
                damaged.append(self._name(checkpoint_of(self._folder, step) / STATE_FILE))
        return damaged

    def _download(self, step: int, files: dict[str, RemoteFile]) -> bool:
        """Fetch a checkpoint, unless it is here and whole. A damaged one is set aside, and gives False."""
        checkpoint = checkpoint_of(self._folder, step)
        if not checkpoints.damage_in(checkpoint):
            return True
        with atomic_write(checkpoint) as temporary:
            make_folder(temporary)
            for name in (name for own, name in _checkpoint_files(files) if own == step):
                files[name].download(temporary / Path(name).name)
        if damage := checkpoints.damage_in(checkpoint):
            log.warning("%s, as it came from %s", damage, self._bucket)
            checkpoints.move_aside(checkpoint)
        return not damage

    def _upload_folder(self, folder: Path, last: str) -> None:
        """Upload a flat folder, in which the file `last` marks the others as whole."""
        self._bucket.delete([self._name(folder / last)])
        self._upload(path for path in visible_entries(folder) if path.name != last)
        self._upload([folder / last])

    def _upload(self, paths: Iterable[Path]) -> None:
        self._bucket.upload({self._name(path): path for path in paths if path.is_file()})

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _unless_down(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except InputError:
            raise
        except CommandError as error:
            log.warning("%s; the run goes on without its mirror for now", error)
            return None


def _checkpoint_files(names: Iterable[str]) -> list[tuple[int, str]]:
    return [(int(found[1]), name) for name in names if (found := _CHECKPOINT_FILE.fullmatch(name))]
