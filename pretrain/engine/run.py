"""A run's folder: whose it is, and where it goes on from."""

import yaml
from pydantic import TypeAdapter

from pretrain.engine.checkpoints import newest_checkpoint, read_state
from pretrain.engine.config import RECIPE_VERSION, RunRecipe, dotted
from pretrain.errors import InputError
from pretrain.files import check_version, published, read_yaml, visible_entries

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
MODEL_FOLDER = "model"


class Run:
    """Making one refuses a folder that holds anything but this very run, and touches nothing."""

    def __init__(self, recipe: RunRecipe) -> None:
        self.recipe, self.folder = recipe, recipe.out
        self._settings = TypeAdapter(type(recipe)).dump_python(recipe, mode="json")
        self.checkpoint = newest_checkpoint(self.folder)
        self._check_folder()
        self.first_step = 1 + (read_state(self.checkpoint).step if self.checkpoint else 0)

    def save_recipe(self) -> None:
        with published(self.folder / CONFIG_FILE) as draft:
            draft.write_text(yaml.safe_dump(self._settings, sort_keys=False), encoding="utf-8")

    def _check_folder(self) -> None:
        config, metrics = self.folder / CONFIG_FILE, self.folder / METRICS_FILE
        entries = visible_entries(self.folder)
        if not entries:
            return
        earlier = read_yaml(config) if config in entries else {}
        if not {"format_version", "out", "train"} <= earlier.keys():
            raise InputError(
                f"{self.folder}: is not empty (it holds {entries[0].name}); choose another --out"
            )
        check_version(config, earlier["format_version"], RECIPE_VERSION)
        if not self.checkpoint and self.folder / MODEL_FOLDER in entries:
            raise InputError(
                f"{self.folder}: holds a model but no checkpoint to resume; choose another --out"
            )
        if not self.checkpoint and not (metrics.exists() and metrics.stat().st_size):
            return  # an attempt that never took a step, so other settings lose nothing

        before, now = dict(dotted(earlier)), dict(dotted(self._settings))
        for key, value in before.items():
            if key not in self.recipe.free_keys and now.get(key) != value:
                raise InputError(
                    f"{self.folder}: holds a run with {key} = {value}, not {now.get(key)};"
                    " resume with the same settings or choose another --out"
                )
