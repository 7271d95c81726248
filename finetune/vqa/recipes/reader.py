"""A fine-tuning recipe, whose architecture decides its keys and may itself be decided by `init`."""

import argparse
import logging
from dataclasses import field, make_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from finetune.vqa.glove import glove_width
from finetune.vqa.models import ARCHITECTURES, model_class
from finetune.vqa.recipes.schema import VqaRecipe
from pretrain.engine.run.checkpoints import newest_checkpoint
from pretrain.errors import InputError
from pretrain.files import read_yaml
from pretrain.model.start import FREE_KEYS, inherited_config
from pretrain.model.stored import read_description
from pretrain.recipes.reader import read_recipe, shipped_recipes

log = logging.getLogger(__name__)

_PACKAGE = "finetune.vqa.recipes"


@cache
def _schema_of(architecture: str) -> type[VqaRecipe]:
    config_type = model_class(architecture).config_type
    model = ("model", config_type, field(default_factory=config_type))
    return make_dataclass("VqaRecipe", [model], bases=(VqaRecipe,), kw_only=True)


def _architecture_in(arguments: list[str]) -> str:
    """A first look only: `read_recipe` reports whatever else is wrong."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", nargs="?")
    parser.add_argument("--architecture", nargs="?")
    flags, _ = parser.parse_known_args(arguments)
    path = shipped_recipes(_PACKAGE).get(flags.recipe, Path(flags.recipe or ""))
    settings = read_yaml(path) if path.is_file() else {}
    architecture = str(flags.architecture or settings.get("architecture", VqaRecipe.architecture))
    if architecture not in ARCHITECTURES:
        raise InputError(f"architecture {architecture!r} is not one of {', '.join(ARCHITECTURES)}")
    return architecture


def read_vqa_recipe(program: str, about: str, arguments: list[str]) -> VqaRecipe:
    """With the architecture settled, as the run's folder will record it."""
    recipe = read_recipe(_schema_of(_architecture_in(arguments)), _PACKAGE, program, about, arguments)
    glove = recipe.data.glove
    if recipe.init:
        # Once there is a checkpoint, the run no longer needs the model that it started from.
        return _with_model_of(newest_checkpoint(recipe.out) or recipe.init, recipe, arguments)
    if glove and hasattr(recipe.model, "word_width"):
        recipe.model = replace(recipe.model, word_width=glove_width(glove))
    return recipe


def _with_model_of(folder: Path, recipe: VqaRecipe, arguments: list[str]) -> VqaRecipe:
    earlier = read_description(folder)
    takes_any_model = recipe.lmh.enabled or recipe.attreg.enabled
    regularises = recipe.attreg.enabled and "answers" in earlier.head
    if not (regularises or (takes_any_model and earlier.architecture != recipe.architecture)):
        return replace(recipe, model=inherited_config(recipe.model, folder, recipe.architecture))

    # Such a recipe is about its loss. Its dropout rates and length limit are for a model made from scratch.
    log.info("keeping the %s model of --init, with its dropout", earlier.architecture)
    flagged = {argument.partition("=")[0] for argument in arguments}
    model = earlier.config(folder, model_class(earlier.architecture).config_type)
    free = {key: getattr(recipe.model, key) for key in FREE_KEYS if f"--model.{key}" in flagged}
    settings: dict[str, Any] = vars(recipe) | {
        "architecture": earlier.architecture,
        "model": replace(model, **free),
    }
    if "--head_dropout" not in flagged:
        settings["head_dropout"] = earlier.head.get("head_dropout", recipe.head_dropout)
    return _schema_of(earlier.architecture)(**settings)
