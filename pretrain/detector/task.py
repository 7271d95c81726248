"""Training the detector on Visual Genome, as a task for the engine."""

import logging
import re
from functools import partial

import torch
from torch import nn

from pretrain.common.hub import loading, weights_folder
from pretrain.common.tensors import WEIGHTS_FILE, load_tensors
from pretrain.detector.batches import DetectorBatches
from pretrain.detector.examples import read_splits
from pretrain.detector.losses import DetectorLosses
from pretrain.detector.spec import DetectorRecipe
from pretrain.detector.validation import validate
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.regions.bottom_up.checkpoints import load_weights, save_config
from pretrain.regions.bottom_up.foreign import ForeignLayer, load_foreign
from pretrain.regions.bottom_up.network import Detector
from pretrain.regions.importers import Names

log = logging.getLogger(__name__)

_TIMM_SHORTCUT = ("downsample.0", "downsample.1")


def take_classifier(detector: Detector, name: str) -> None:
    """Start the detector's ResNet from the timm classifier `name`."""
    with loading(name):
        stored = load_tensors(weights_folder(name) / WEIGHTS_FILE)
    tensors = {key: tensor for key, tensor in stored.items() if not key.startswith("fc.")}
    places = {"backbone.stem": ForeignLayer("conv1", "bn1")}
    for ours, _ in detector.named_modules():
        if match := re.fullmatch(r"\w+\.res(\d)\.(\d+)\.(?:conv(\d)|shortcut)", ours):
            block = f"layer{int(match[1]) - 1}.{match[2]}"
            layer, norm = (f"conv{match[3]}", f"bn{match[3]}") if match[3] else _TIMM_SHORTCUT
            places[ours] = ForeignLayer(f"{block}.{layer}", f"{block}.{norm}")
    load_foreign(name, "model.blocks and model.width", tensors, detector, places)


def fix_first_stage(detector: Detector) -> None:
    """Freeze the stem and the first stage. Their parameters become buffers, which the engine leaves alone."""
    layers: list[nn.Module] = [detector.backbone.stem, *detector.backbone.res2.modules()]
    for layer in layers:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            delattr(layer, name)
            layer.register_buffer(name, parameter.detach())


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
        save_config=partial(save_config, recipe.model, splits.names, fixed),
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
