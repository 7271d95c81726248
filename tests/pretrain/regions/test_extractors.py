import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pretrain.common.errors import InputError
from pretrain.regions.detr import DetrExtractor
from pretrain.regions.extractor import pool_boxes
from pretrain.regions.grid import DinoExtractor, GridExtractor
from pretrain.regions.images import load_image
from tests.support import needs_gpu, shared


@pytest.fixture(scope="module")
def detr():
    return DetrExtractor(image_size=320)


def noise(path, size, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size[::-1], 3), np.uint8)).save(path)
    return path


@given(st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True), st.integers(0, 11))
def test_pooling_equals_the_mean_over_an_enlarged_map(columns, top):
    left, right = sorted(columns)
    feature_map = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
    enlarged = feature_map.repeat_interleave(4, 1).repeat_interleave(3, 2)
    pooled = pool_boxes(feature_map, torch.tensor([[left, top, right, 12]]) / 12)
    torch.testing.assert_close(pooled[0], enlarged[:, top:, left:right].mean((1, 2)), atol=1e-4, rtol=0)


def test_detr_finds_what_transformers_own_pipeline_finds(detr):
    import transformers

    path = min(shared("formats/coco_full_size/images").iterdir())
    [regions] = detr.extract([path])
    image = load_image(path)
    size = {"shortest_edge": 320, "longest_edge": 533}
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size=size)
    with torch.no_grad():
        plain = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        output = plain(**processor(image, return_tensors="pt"))
    [found] = processor.post_process_object_detection(output, 0.95, [image.size[::-1]])

    assert 10 <= len(regions.boxes) <= 36 and regions.features.shape[1] == 2048
    assert len(found["boxes"])
    for box, label in zip(found["boxes"].cpu().numpy(), found["labels"].tolist(), strict=True):
        distances = np.abs(regions.boxes - box).max(1)
        assert distances.min() < 8
        assert regions.class_ids[distances.argmin(), 0] == label


@pytest.mark.parametrize("size", [(1, 1), (900, 2)])
def test_detr_gives_valid_regions_for_odd_images(detr, tmp_path, size):
    [regions] = detr.extract([noise(tmp_path / "odd.png", size)])
    assert len(regions.boxes) >= 10 and np.isfinite(regions.features).all()
    assert (regions.boxes >= 0).all() and (regions.boxes[:, 2:] <= size).all()


def test_detr_at_its_own_boxes_gives_its_own_regions_whatever_the_batch_mates(detr, tmp_path, monkeypatch):
    monkeypatch.setattr(detr, "image_size", 96)
    monkeypatch.setattr(detr, "batch_size", 3)
    paths = [noise(tmp_path / f"{n}.png", size, n) for n, size in enumerate([(90, 60), (60, 90), (90, 60)])]
    [alone] = detr.extract(paths[2:])
    *_, together = detr.extract(paths)
    *_, given = detr.extract(
        paths, [[[0, 0, 1, 1]], [[0, 0, 1, 1]], (alone.boxes / (90, 60, 90, 60)).tolist()]
    )
    for regions in (together, given):
        np.testing.assert_allclose(regions.boxes, alone.boxes, atol=0.1)
        np.testing.assert_allclose(regions.features, alone.features, atol=0.02, rtol=0.02)
        np.testing.assert_allclose(regions.class_probabilities, alone.class_probabilities, atol=0.02)


def test_the_grid_at_its_own_cells_gives_its_own_regions(tmp_path):
    grid, path = GridExtractor(image_size=128), noise(tmp_path / "a.png", (100, 100))
    [cells] = grid.extract([path])
    [given] = grid.extract([path], [(cells.boxes[::-1] / 100).tolist()])
    np.testing.assert_allclose(given.features[::-1], cells.features, atol=1e-2)
    np.testing.assert_allclose(given.class_probabilities[::-1], cells.class_probabilities, atol=1e-2)


def test_dino_cells_are_the_means_of_the_patches_that_transformers_gives(tmp_path):
    import transformers

    path = noise(tmp_path / "a.png", (112, 112))
    [regions] = DinoExtractor(image_size=112).extract([path])
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    with torch.no_grad():
        plain = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        output = plain(
            **processor(load_image(path), do_resize=False, do_center_crop=False, return_tensors="pt")
        )
    cells = output.last_hidden_state[0, 1:].reshape(4, 2, 4, 2, 384).mean((1, 3)).reshape(16, 384)
    np.testing.assert_allclose(regions.features, cells, atol=0.1)
    np.testing.assert_allclose(regions.pooled, output.pooler_output[0], atol=0.1)
    assert regions.boxes[1].tolist() == [28, 0, 56, 28] and regions.class_ids is None


def test_dino_refuses_other_weights_and_a_size_that_cuts_a_patch(text_checkpoint):
    with pytest.raises(InputError, match="100 is not a multiple of 14"):
        DinoExtractor(image_size=100)
    with pytest.raises(InputError, match=str(text_checkpoint)):
        DinoExtractor(str(text_checkpoint))


@needs_gpu
def test_half_precision_on_a_gpu_stays_close_to_full(detr, tmp_path, monkeypatch):
    arguments = [noise(tmp_path / "a.png", (320, 240))], [[[0.1, 0.2, 0.7, 0.9]]]
    [half] = detr.extract(*arguments)
    assert detr.half_precision
    monkeypatch.setattr(detr, "half_precision", False)
    [full] = detr.extract(*arguments)
    np.testing.assert_allclose(half.features, full.features, atol=0.05, rtol=0.05)


def test_grid_regions_keep_their_order_and_ignore_batch_mates(tmp_path):
    grid = GridExtractor(image_size=64)
    paths = [noise(tmp_path / f"{number}.png", (40 + number, 80), number) for number in range(70)]
    together = list(grid.extract(paths))
    [alone] = grid.extract(paths[66:67])
    assert [regions.image_size[0] for regions in together] == list(range(40, 110))
    np.testing.assert_allclose(alone.features, together[66].features, atol=1e-2)
    assert alone.features.shape == (16, 512)
    assert alone.boxes[1].tolist() == [26.5, 0, 53, 20]
