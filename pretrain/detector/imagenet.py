"""Starting the detector's ResNet from one of timm's classifiers."""

import re

from torch import nn

from pretrain.common.hub import loading, weights_folder
from pretrain.common.tensors import WEIGHTS_FILE, load_tensors
from pretrain.regions.bottom_up.foreign import Place, check_shapes, shapes_at, take_weights, without_counters
from pretrain.regions.bottom_up.network import Detector


def take_classifier(detector: Detector, name: str) -> None:
    with loading(name):
        stored = without_counters(load_tensors(weights_folder(name) / WEIGHTS_FILE))
    tensors = {key: tensor for key, tensor in stored.items() if not key.startswith("fc.")}
    places = {"backbone.stem": Place("conv1", "bn1")}
    for ours, _ in detector.named_modules():
        if found := re.fullmatch(r"\w+\.res(\d)\.(\d+)\.(?:conv(\d)|shortcut)", ours):
            block = f"layer{int(found[1]) - 1}.{found[2]}"
            layer, norm = (
                (f"conv{found[3]}", f"bn{found[3]}") if found[3] else ("downsample.0", "downsample.1")
            )
            places[ours] = Place(f"{block}.{layer}", f"{block}.{norm}")
    check_shapes(name, "model.blocks and model.width", tensors, shapes_at(detector, places))
    take_weights(detector, places, tensors)


def fix_first_stage(detector: Detector) -> None:
    """Its parameters become buffers, as the engine trains every parameter."""
    layers: list[nn.Module] = [detector.backbone.stem, *detector.backbone.res2.modules()]
    for layer in layers:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            delattr(layer, name)
            layer.register_buffer(name, parameter.detach())
