"""The start of a run: its data, and its model from a checkpoint, from `init` or from scratch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pretrain.common.environment import Launch
from pretrain.common.errors import InputError
from pretrain.common.migrations import is_legacy_run
from pretrain.common.rng import Indices
from pretrain.common.tensors import WEIGHTS_FILE, load_checked_tensors
from pretrain.engine.data.loader import load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import BatchSource, Forward, Task
from pretrain.engine.totals import mean_metrics, summed_totals
from pretrain.model.metadata import model_folder, read_metadata
from pretrain.model.stored import StoredModel, check_shards_fit, parts_of
from pretrain.model.tokenizer import Tokenizer
from pretrain.recipes.schema import CaptionsConfig, ModelRecipe
from pretrain.regions.types import ExtractorInfo, check_extractor
from pretrain.shards.exclusion import exclusion_fingerprints, log_dropped, shared_images
from pretrain.shards.reader import Shards
from pretrain.shards.resolver import ImageResolver
from pretrain.shards.training_images import TrainingImages

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=StoredModel)


class CaptionData(NamedTuple):
    """The shards of a run that trains on their own captions, and the images that it leaves out."""

    shards: Shards
    validation: Shards | None
    resolver: ImageResolver
    excluded: Indices
    """The images of `data.exclude` and of the validation shards."""
    fingerprints: dict[str, str]

    @property
    def trained_images(self) -> NDArray[np.bool_]:
        """Whether each image is trained on."""
        return self.resolver.captioned() & ~self.resolver.mask_of(self.excluded)


def open_captions(recipe: ModelRecipe, run: Run) -> CaptionData:
    """Open the training and the validation shards. No image of the second is trained on."""
    data = recipe.data
    assert isinstance(data, CaptionsConfig)
    shards = data.open(run.folder)
    validation, resolver = data.open_validation(run.folder, like=shards), ImageResolver(shards)
    excluded = data.excluded(resolver)
    fingerprints = {"data.shards": shards.fingerprint, **exclusion_fingerprints(excluded)}
    if validation and len(shared := np.setdiff1d(shared_images(resolver, validation), excluded)):
        if data.allow_overlap or is_legacy_run():
            log.warning(f"{len(shared):,} images of data.validation_shards are also trained on")
        else:
            log_dropped(resolver, shared, "data.validation_shards")
            fingerprints |= exclusion_fingerprints(shared, "the overlap with data.validation_shards")
            excluded = np.union1d(excluded, shared)
            left = np.diff(np.searchsorted(excluded, np.cumsum([0, *shards.images_per_set])))
            for folder in compress(shards.folders, left == shards.images_per_set):
                raise InputError(
                    f"{folder}: no image is left to train on, as data.validation_shards has the same ones, by"
                    " name, COCO id or bytes; validate on other images, or pass --data.allow_overlap true"
                )
    return CaptionData(shards, validation, resolver, excluded, fingerprints)


def attach_validation(task: Task, recipe: ModelRecipe, batches: BatchSource) -> None:
    """Make `task` validate by its own losses over `batches`, each sample counted once."""
    config, losses, weights = recipe.train, task.losses, task.weights

    def validate(model: Forward, ranks: Ranks) -> dict[str, float]:
        epoch = load_epoch(batches, config.micro_batch_size, ranks, config.workers, task.group_size)
        return mean_metrics(summed_totals(losses, model, epoch, weights, ranks), weights)

    task.validate = validate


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
    """Build the model that `run` trains on regions from `extractor`. `head` goes to its constructor.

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
        return model
    allow_other, flag = recipe.data.allow_other_extractor, "--data.allow_other_extractor true"
    check_extractor(earlier, read_metadata(earlier).extractor, extractor, allow_other=allow_other, flag=flag)
    if not run.branch_point:  # the engine checks and loads a branch's weights
        _take_parts(model, earlier)
    model.training_images = replace(TrainingImages.load(earlier), is_complete=False)
    return model


def record_training_images(model: StoredModel, run: Run, resolver: ImageResolver, images: ArrayLike) -> None:
    """Add `images` to the record that `model` is saved with. Until then, that counts as incomplete."""
    if Launch.from_environment().rank or (run.checkpoint and len(model.training_images.low_bits)):
        return  # only the main rank saves, and a checkpoint has them already
    earlier = run.recipe.branch_from or getattr(run.recipe, "init", None)
    # The checkpoint of a run that began before there were records knows nothing of its start model.
    is_complete = not earlier or (
        not run.checkpoint and TrainingImages.load(model_folder(earlier)).is_complete
    )
    model.training_images = replace(
        model.training_images.with_images(resolver, images), is_complete=is_complete
    )


def _take_parts(model: StoredModel, init: Path) -> None:
    earlier, weights = read_metadata(init), load_checked_tensors(init / WEIGHTS_FILE)
    taken = model.reusable_parts(earlier) & model.parts & parts_of(weights)
    if not taken:
        raise InputError(f"{init}: is a {earlier.kind} model, of which a {model.kind} model can use no part")
    model.load_weights(init, weights, taken)
    new = ", ".join(sorted(model.parts - taken)) or "nothing"
    log.info("starting from %s: took %s; new: %s", init, ", ".join(sorted(taken)), new)
