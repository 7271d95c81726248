import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.testing import assert_close

from pretrain.common.errors import InputError
from pretrain.detector.task import fix_first_stage, take_classifier
from pretrain.regions.bottom_up.config import DetectorConfig
from pretrain.regions.bottom_up.network import Detector
from pretrain.regions.bottom_up.proposals import apply_offsets, offsets_between
from tests.pretrain.regions.bottom_up.small import random_detector

SIDES = st.integers(16, 90)


@settings(max_examples=20)
@given(sizes=st.lists(st.tuples(SIDES, SIDES), min_size=2, max_size=3), caffe_strides=st.booleans())
def test_padding_changes_nothing(sizes, caffe_strides):
    detector = random_detector(caffe_strides=caffe_strides)
    pixels = torch.randn(len(sizes), 3, 90, 90)
    for image, (width, height), padded in zip(pixels, sizes, detector(pixels, sizes).images(), strict=True):
        [alone] = detector(image[None, :, :height, :width], [(width, height)]).images()
        assert_close(padded, alone, atol=1e-3, rtol=1e-3)


@given(seed=st.integers(0, 2**32))
def test_offsets_move_a_box_onto_its_target(seed):
    torch.manual_seed(seed)
    corners = 50 * torch.rand(2, 9, 2)
    boxes, targets = torch.cat([corners, corners + 1 + 49 * torch.rand(2, 9, 2)], 2)
    assert_close(
        apply_offsets(boxes, offsets_between(boxes, targets), (100, 100)), targets, atol=1e-3, rtol=0
    )


def test_an_imagenet_start_gives_the_classifier_s_feature_map(tmp_path):
    torch.manual_seed(0)
    classifier = timm.models.ResNet(timm.models.resnet.Bottleneck, (1, 2, 1, 1), num_classes=3).eval()
    for norm in classifier.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.2, 0.8)
    save_file(classifier.state_dict(), tmp_path / "model.safetensors")
    detector = Detector(DetectorConfig(blocks=[1, 2, 1, 1], proposer_width=1), 1, 1)
    take_classifier(detector, str(tmp_path))
    fix_first_stage(detector)

    pixels = torch.randn(1, 3, 37, 50)
    [expected] = classifier.forward_intermediates(pixels, indices=[3], intermediates_only=True)
    assert_close(detector.feature_maps(pixels, [(50, 37)])[0], expected, atol=1e-4, rtol=1e-4)
    assert_close(detector.head.res5[0].conv2.weight, classifier.layer4[0].conv2.weight)
    assert {name.split(".")[0] for name, _ in detector.backbone.named_parameters()} == {"res3", "res4"}
    with pytest.raises(InputError, match=r"model.blocks.*without a place \(layer2.1"):
        take_classifier(Detector(DetectorConfig(blocks=[1, 1, 1, 1], proposer_width=1), 1, 1), str(tmp_path))
