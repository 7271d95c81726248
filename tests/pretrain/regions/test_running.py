"""The fast paths of extraction, each beside the plain one."""

import logging

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.ops import FrozenBatchNorm2d

from pretrain.common.errors import CommandError, InputError
from pretrain.regions.extractor import Extractor, fold_batch_norms, pool_boxes, regions_from
from pretrain.regions.types import ExtractorInfo


class Colours(Extractor):
    """Its features are the mean colour, and its memory holds `capacity` images."""

    info = ExtractorInfo("colours", "", 3)
    mean, std = (0, 0, 0), (1 / 255,) * 3

    def __init__(self, batch_size, capacity=99, gain=1.0):
        super().__init__()
        self.batch_size, self.capacity, self.gain, self.batches = batch_size, capacity, gain, []

    def resize(self, image):
        return image.resize((image.width, 8))

    def regions_of(self, pixels, original_sizes):
        return self.regions_at(pixels, original_sizes, [pixels.new_tensor([[0, 0, 1, 1]])] * len(pixels))

    def regions_at(self, pixels, original_sizes, boxes):
        if len(pixels) > self.capacity:
            raise torch.OutOfMemoryError
        self.batches.append(len(pixels))
        scaled = pixels @ (self.gain * torch.eye(pixels.shape[-1], device=self.device))
        maps = scaled.float() / self.gain
        features = map(pool_boxes, maps, boxes)
        return list(map(regions_from, original_sizes, boxes, features, [None] * len(maps), maps.mean((2, 3))))


def photographs(widths):
    """The red of each is its number. One of width 0 cannot be read."""

    def decode(number, width):
        if not width:
            raise InputError(number)
        return Image.new("RGB", (width, 8), (number, 0, 0))

    return [lambda arguments=arguments: decode(*arguments) for arguments in enumerate(widths)]


def numbers_in(results):
    return [each.args[0] if isinstance(each, InputError) else round(each.features[0, 0]) for each in results]


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    logger = logging.getLogger("pretrain.regions.extractor")
    monkeypatch.setattr(logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


@given(st.lists(st.integers(0, 3), max_size=60), st.integers(1, 6), st.integers(1, 6))
def test_no_image_is_lost_or_run_twice_whatever_the_shapes_and_the_memory(widths, batch_size, capacity):
    extractor = Colours(batch_size, capacity)
    assert numbers_in(extractor.extract(photographs(widths))) == list(range(len(widths)))
    assert sum(extractor.batches) == np.count_nonzero(widths)


def test_equal_shapes_fill_a_batch_and_a_lack_of_memory_halves_it(warnings):
    roomy, tight = Colours(8), Colours(8, capacity=3)
    for extractor in (roomy, tight):
        list(extractor.extract(photographs([1, 2] * 8)))
    assert (roomy.batches, tight.batches) == ([8, 8], [2] * 8)
    assert [message[-12:] for message in warnings] == ["batches of 4", "batches of 2"]
    with pytest.raises(CommandError, match="too little free memory for one image"):
        list(Colours(8, capacity=0).extract(photographs([1] * 9)))


def test_decoding_runs_only_a_few_batches_ahead():
    decoded = []
    results = Colours(2).extract([lambda: decoded.append(1) or Image.new("RGB", (4, 8))] * 1000)
    next(results)
    results.close()
    assert 2 < len(decoded) < 20


def test_an_overflow_in_half_precision_is_done_again_in_full(warnings):
    extractor = Colours(1, gain=30_000.0)
    extractor.half_precision = True
    assert numbers_in(extractor.extract(photographs([4] * 5))) == [0, 1, 2, 3, 4]
    assert len(extractor.batches) == 6 and len(warnings) == 1
    with pytest.raises(InputError, match="not finite"):
        list(Colours(1, gain=np.nan).extract(photographs([4])))


def test_small_images_bring_one_warning(warnings):
    extractor = Colours(1)
    extractor.resize = lambda image: image.resize((40, 40))
    list(extractor.extract(photographs([40, 20])))
    assert not warnings
    list(extractor.extract(photographs([5, 6, 7])))
    [message] = warnings
    assert "5 x 8" in message


@pytest.mark.parametrize(
    ("build", "share_left"),
    [
        (lambda: timm.create_model("test_resnet", stem_type=""), 0),
        (lambda: ResNet(BasicBlock, [1] * 4, norm_layer=FrozenBatchNorm2d), 0),
        (lambda: timm.create_model("test_efficientnet"), 1),
    ],
    ids=["plain", "frozen", "with an activation inside"],
)
def test_folding_changes_no_output(build, share_left):
    def norms():
        return [module for module in network.modules() if hasattr(module, "running_var")]

    torch.manual_seed(0)
    network, pixels = build().eval().requires_grad_(False), torch.randn(1, 3, 32, 32)
    for norm in norms():
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.2, 1)
    plain, count = network(pixels), len(norms())
    fold_batch_norms(network)
    torch.testing.assert_close(network(pixels), plain, rtol=1e-3, atol=1e-3)
    assert len(norms()) == share_left * count
