"""Any vision encoder as an extractor, held to its own library's preprocessing and outputs."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from pretrain.common.errors import InputError
from pretrain.regions.catalog import build_extractor, extractor_of_model, without_local_paths
from pretrain.regions.grid import DinoExtractor, EncoderExtractor, GridExtractor

SIZES = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TOWER = SIZES | {"image_size": 48, "patch_size": 8}
TWO_TOWERS = {"vision_config": TOWER, "text_config": SIZES | {"vocab_size": 9}}
SQUARE = {"size": {"height": 48, "width": 48}}
CROPPED = {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}
# The model, its settings, its processor, that one's settings, and the tokens before the patches.
TOWERS = {
    "vit": ("ViTForImageClassification", TOWER, "ViT", SQUARE, 1),
    "clip": ("CLIPModel", TWO_TOWERS, "CLIP", CROPPED, 1),
    "clip tower": ("CLIPVisionModelWithProjection", TOWER, "CLIP", CROPPED, 1),
    "siglip": ("SiglipModel", TWO_TOWERS, "Siglip", SQUARE, 0),
    "dinov2": ("Dinov2Model", TOWER, "Bit", CROPPED, 1),
    "registers": ("Dinov2WithRegistersModel", TOWER | {"num_register_tokens": 20}, "Bit", CROPPED, 21),
}


def noise(side):
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (side, side, 3), np.uint8))


def regions_of(extractor, image):
    [regions] = extractor.extract([lambda: image])
    return regions


def write_tower(folder, name, settings, processor, processor_settings):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings)).eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**processor_settings)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def write_timm(folder, architecture, **settings):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=20, **settings).eval()
    about = model.pretrained_cfg | {"input_size": (3, 64, 64), "crop_pct": 1.0, "num_classes": 20}
    config = {
        "architecture": architecture,
        "num_classes": 20,
        "model_args": settings,
        "pretrained_cfg": about,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model, timm.data.create_transform(**timm.data.resolve_data_config(about))


@pytest.mark.parametrize("family", TOWERS)
def test_a_tower_of_transformers_gives_the_means_of_its_patches(family, tmp_path):
    *recipe, leading = TOWERS[family]
    model, processor = write_tower(tmp_path, *recipe)
    tower = getattr(model, "vision_model", model.base_model)
    with torch.no_grad():
        [tokens] = tower(**processor(noise(90), return_tensors="pt")).last_hidden_state
    regions = regions_of(EncoderExtractor(str(tmp_path), grid="2x3"), noise(90))

    cells = tokens[leading:].reshape(2, 3, 3, 2, 12).mean((1, 3)).reshape(6, 12)
    np.testing.assert_allclose(regions.features, cells, atol=0.01)
    np.testing.assert_allclose(regions.pooled, tokens[0] if leading else tokens.mean(0), atol=0.01)
    np.testing.assert_allclose(regions.boxes[4], [30, 45, 60, 90], atol=1e-4)
    assert regions_of(EncoderExtractor(str(tmp_path), 32, 5), noise(90)).features.shape == (25, 12)


VIT = {"img_size": 64, "embed_dim": 12, "depth": 1, "num_heads": 2}
SWIN = {"img_size": 64, "embed_dim": 8, "depths": (1, 1, 1), "num_heads": (1, 1, 1), "window_size": 4}


@pytest.mark.parametrize(
    ("architecture", "settings", "layout"),
    [
        ("vit_tiny_patch16_224", VIT, "tokens"),
        ("vit_tiny_patch16_224", VIT | {"reg_tokens": 4}, "tokens"),
        ("vit_base_patch16_siglip_224", VIT, "tokens"),
        ("swin_tiny_patch4_window7_224", SWIN, "channels last"),
        ("convnext_atto", {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 12)}, "channels first"),
        ("mobilenetv3_small_050", {}, "channels first"),
    ],
)
def test_a_model_of_timm_gives_its_last_map(architecture, settings, layout, tmp_path):
    model, transform = write_timm(tmp_path, architecture, **settings)
    with torch.no_grad():
        output = model.forward_features(transform(noise(90))[None])
        probabilities = model.forward_head(output)[0].softmax(0)
    if layout == "tokens":
        places = output[0, -16:]
    else:
        places = (output[0] if layout == "channels last" else output[0].permute(1, 2, 0)).flatten(0, 1)
    extractor = EncoderExtractor(str(tmp_path), grid=round(len(places) ** 0.5))
    scale = places.abs().max().item()
    np.testing.assert_allclose(regions_of(extractor, noise(90)).features, places, atol=0.005 * scale)

    [whole] = extractor.extract([lambda: noise(90)], [[[0, 0, 1, 1]]])
    if layout == "tokens":
        assert whole.class_ids is None
        assert regions_of(EncoderExtractor(str(tmp_path), 96), noise(90)).features.shape == (16, 12)
    else:
        np.testing.assert_allclose(whole.class_probabilities[0], probabilities[whole.class_ids[0]], rtol=2e-3)


def test_the_projection_of_a_clip_tower_gives_no_classes(tmp_path):
    write_timm(tmp_path, "convnext_base.clip_laion2b", depths=(1, 1, 1, 1), dims=(8, 8, 8, 8))
    assert regions_of(EncoderExtractor(str(tmp_path)), noise(90)).class_ids is None


def test_a_grid_cell_takes_in_whole_the_places_that_it_touches():
    grid = GridExtractor(image_size=96, grid=2)
    places = regions_of(GridExtractor(image_size=96, grid=3), noise(90)).features.reshape(3, 3, -1)
    expected = places[:2, 1:].astype(np.float32).mean((0, 1))
    np.testing.assert_allclose(regions_of(grid, noise(90)).features[1], expected, atol=0.01)


def test_a_model_gets_back_the_grid_that_it_was_trained_on(tmp_path):
    write_tower(tmp_path, *TOWERS["vit"][:4])
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    info = build_extractor("encoder", {"weights": str(tmp_path), "grid": 7}).info
    info = without_local_paths(info)
    assert info.settings["weights"] == f"./{tmp_path.name}"
    assert len(regions_of(extractor_of_model("model", info, {}), noise(30)).boxes) == 49


def test_what_gives_no_map_is_refused(tmp_path, text_checkpoint):
    write_tower(tmp_path / "mae", "ViTMAEModel", TOWER, "ViT", SQUARE)
    write_tower(tmp_path / "video", "VideoMAEModel", TOWER | {"num_frames": 2}, "VideoMAE", CROPPED)
    write_tower(tmp_path / "naflex", "Siglip2VisionModel", SIZES, "Siglip2", {})
    write_tower(tmp_path / "yolos", "YolosModel", TOWER | {"image_size": [48, 48]}, "ViT", SQUARE)
    write_tower(tmp_path / "vit", *TOWERS["vit"][:4])
    write_tower(tmp_path / "bare", *TOWERS["vit"][:4])
    (tmp_path / "bare/preprocessor_config.json").unlink()
    for settings, message in [
        ({}, "needs --weights"),
        ({"weights": str(tmp_path)}, "holds neither model.safetensors"),
        ({"weights": str(text_checkpoint)}, "type bert gives no map"),
        ({"weights": str(tmp_path / "mae")}, "type vit_mae gives no map"),
        ({"weights": str(tmp_path / "video")}, "type videomae gives no map"),
        ({"weights": str(tmp_path / "naflex")}, "type siglip2_vision_model gives no map"),
        ({"weights": str(tmp_path / "yolos")}, "type yolos gives no map"),
        ({"weights": str(tmp_path / "bare")}, "bare: .*image processor"),
        ({"weights": str(tmp_path / "vit"), "image_size": 50}, "50 is not a multiple of 8"),
        *(({"grid": grid}, "rows x columns") for grid in (0, 65, "7x", 2.5, "many")),
    ]:
        with pytest.raises(InputError, match=message):
            EncoderExtractor(**settings)
    with pytest.raises(InputError, match="not a DINOv2"):
        DinoExtractor(str(tmp_path / "vit"))
