from dataclasses import replace

import numpy as np
import pytest

from pretrain.common.errors import InputError
from pretrain.common.migrations import rules_of
from pretrain.regions.types import ExtractorInfo, FeatureSignature, check_extractor


def imported(detector, corpus, change=lambda features: features):
    """A detector gives each channel a bias, which a corpus moves half as much."""
    rng = np.random.default_rng(100 + corpus)
    bias = np.random.default_rng(detector).normal(size=300) + rng.normal(size=300) / 2
    images = [change((bias + rng.normal(size=300) + rng.normal(size=(9, 300))).clip(0)) for _ in range(32)]
    return ExtractorInfo("imported", "bottom-up", 300, signature=FeatureSignature.of(images))


def check(first, second, allow_other=False):
    check_extractor("model", first, second, allow_other=allow_other, flag="--allow")


def test_one_detector_on_other_images_or_without_a_signature_fits():
    for corpus in range(1, 9):
        assert not imported(0, 0).difference_from(imported(0, corpus))
    assert not imported(0, 0).difference_from(replace(imported(1, 0), signature=None))


@pytest.mark.parametrize(
    ("other", "sign"),
    [
        (imported(1, 1), "unrelated channels"),
        (imported(0, 0, lambda features: 5 * features), "magnitude"),
        (imported(0, 0, lambda features: features - 0.5), "zero features"),
    ],
)
def test_two_detectors_of_one_name_and_width_are_refused(other, sign):
    with pytest.raises(InputError, match=f"two detectors.*{sign}.*--allow"):
        check(imported(0, 0), other)
    check(imported(0, 0), other, allow_other=True)


@pytest.mark.parametrize("change", [{"image_size": 112}, {"grid": "7x7"}])
def test_another_image_size_or_grid_is_refused_unless_a_run_began_so(change, caplog):
    first = ExtractorInfo("grid", "0", 8, settings={"image_size": 56})
    second = replace(first, settings=first.settings | change)
    with pytest.raises(InputError, match=r"image size 56 and image size .*--allow"):
        check(first, second)
    with rules_of(1):
        check(first, second)
    assert "resumes as it began" in caplog.text
