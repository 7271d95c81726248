"""Where a run's model comes from: its own checkpoint, the earlier model of `init`, or scratch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from pretrain.common.errors import InputError
from pretrain.common.tensors import WEIGHTS_FILE, load_checked_tensors
from pretrain.engine.run.folder import Run
from pretrain.model.metadata import model_folder, read_metadata
from pretrain.model.stored import StoredModel, check_shards_fit, parts_of
from pretrain.model.tokenizer import Tokenizer
from pretrain.recipes.schema import ModelRecipe
from pretrain.regions.types import ExtractorInfo, check_extractor

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=StoredModel)


def start_model(
    model_class: type[Model],
    recipe: ModelRecipe,
    run: Run,
    extractor: ExtractorInfo,
    *,
    texts: Sequence[str] = (),
    glove: Path | None = None,
    **head: Any,
) -> Model:
    """The model that `run` trains on regions from `extractor`. `head` goes to its constructor.

    `texts` and `glove` are for a model that builds its own vocabulary.
    """
    torch.manual_seed(recipe.train.seed)
    check_shards_fit(recipe.model, extractor)
    if run.checkpoint:
        return model_class.from_pretrained(run.checkpoint)
    earlier = run.branch_point or (recipe.init and model_folder(recipe.init))
    tokenizer = Tokenizer.load(earlier) if earlier else model_class.new_tokenizer(recipe.model, texts)
    model = model_class(recipe.model, tokenizer, extractor, **head)
    if not earlier:
        model.start_text(glove)
    elif not run.branch_point:  # the engine checks and loads a branch's weights
        _take_parts(model, earlier, recipe.data.allow_other_extractor)
    return model


def _take_parts(model: StoredModel, init: Path, allow_other_extractor: bool) -> None:
    earlier, flag = read_metadata(init), "--data.allow_other_extractor true"
    check_extractor(init, earlier.extractor, model.extractor, allow_other=allow_other_extractor, flag=flag)
    weights = load_checked_tensors(init / WEIGHTS_FILE)
    taken = model.reusable_parts(earlier) & model.parts & parts_of(weights)
    if not taken:
        raise InputError(f"{init}: is a {earlier.kind} model, of which a {model.kind} model can use no part")
    model.load_weights(init, weights, taken)
    new = ", ".join(sorted(model.parts - taken)) or "nothing"
    log.info("starting from %s: took %s; new: %s", init, ", ".join(sorted(taken)), new)
