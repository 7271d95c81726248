"""Training the detector on Visual Genome, as a task for the engine."""

import logging
from functools import partial

import torch

from pretrain.detector.batches import DetectorBatches
from pretrain.detector.examples import read_splits
from pretrain.detector.imagenet import fix_first_stage, take_classifier
from pretrain.detector.losses import DetectorLosses
from pretrain.detector.recipes.schema import DetectorRecipe
from pretrain.detector.validation import validate
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.regions.bottom_up.network import Detector
from pretrain.regions.bottom_up.stored import describe, load_weights
from pretrain.regions.names import Names

log = logging.getLogger(__name__)


def detector_task(recipe: DetectorRecipe, run: Run) -> Task:
    train, splits = recipe.train, read_splits(recipe.data)
    fingerprints = {"data.annotations": splits.fingerprint}
    run.check_data(fingerprints)  # or other classes would be reported as weights of another shape
    detector = _start_detector(recipe, run, splits.names)
    # Copied now, before 16-bit training rounds them.
    fixed = {name: buffer.clone() for name, buffer in detector.named_buffers()}
    batches = partial(
        DetectorBatches, image_size=recipe.model.image_size, attribute_count=detector.attribute_count
    )
    losses = DetectorLosses(recipe.losses, detector.class_count)
    task = Task(
        module=detector,
        batches=batches(splits.training, seed=train.seed, flip=recipe.data.flip),
        losses=losses,
        weights=losses.weights,
        optimizer=build_optimizer(detector, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, len(splits.training) / train.batch_size),
        fingerprints=fingerprints,
        describe=partial(describe, recipe.model, splits.names, fixed),
        adjustable=("model.image_size", "model.candidates", "model.proposals"),
    )
    if splits.validation:
        task.maximised = "map"
        task.validate = partial(
            validate,
            batches=batches(splits.validation),
            micro_batch_size=train.micro_batch_size,
            workers=train.workers,
        )
    else:
        log.info("no image is held out: no mAP is measured, and the last model is kept")
    return task


def _start_detector(recipe: DetectorRecipe, run: Run, names: Names) -> Detector:
    torch.manual_seed(recipe.train.seed)
    detector = Detector(recipe.model, *map(len, names))
    if checkpoint := run.checkpoint or run.branch_point:
        load_weights(detector, checkpoint)
    elif recipe.backbone:
        take_classifier(detector, recipe.backbone)
    if recipe.backbone:
        fix_first_stage(detector)
    return detector
