"""A detector small enough for tests, and scenes to train it on."""

import json

import torch
from PIL import Image

from benchmarks.detector import write_scenes
from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.network import Detector

SETTINGS = {"blocks": [1, 2, 1, 2], "width": 2, "image_size": 96, "proposer_width": 6, "proposals": 12}
CLASS_COUNT, ATTRIBUTE_COUNT = 5, 3


def config(**settings):
    return DetectorConfig(**SETTINGS | settings)


def random_detector(**settings):
    """With no weight left at zero."""
    torch.manual_seed(0)
    detector = Detector(config(pool_size=3, **settings), CLASS_COUNT, ATTRIBUTE_COUNT)
    for parameter in detector.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return detector


def uneven_scenes(folder, count=10):
    """Of three shapes, so that batches need padding."""
    write_scenes(folder, range(count))
    for number in range(count):
        path = folder / "images" / f"{number}.jpg"
        Image.open(path).resize([(224, 224), (224, 170), (150, 224)][number % 3]).save(path)
    return folder


def data_flags(folder):
    return ["--data.annotations", folder, "--data.images", folder / "images"]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
