"""Dual encoders as extractors, held to transformers' own vectors."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pretrain.common.errors import InputError
from pretrain.regions.catalog import extractor_of_model
from pretrain.regions.grid import EncoderExtractor
from pretrain.regions.siglip import SiglipExtractor
from pretrain.regions.types import cosines
from tests.dual_encoders import FAMILIES, TEXTS, VISION, blotches, own_outputs, write_dual_encoder

IMAGES = [blotches(0), blotches(1, (35, 90)), blotches(2, (32, 32))]


def extract(extractor, boxes=()):
    return list(extractor.extract([lambda image=image: image for image in IMAGES], boxes))


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 1e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_are_those_of_transformers(family, bf16, tolerance, tmp_path, monkeypatch):
    monkeypatch.setattr("pretrain.regions.siglip.has_bf16", lambda device: bf16)
    texts = [*TEXTS, "a very long text " * 20]
    own = own_outputs(write_dual_encoder(tmp_path, family), IMAGES, texts)
    extractor = SiglipExtractor(str(tmp_path))
    image_vectors = np.stack([regions.vector for regions in extract(extractor)])
    text_vectors = np.stack(list(extractor.embed_texts(texts)))

    assert image_vectors.shape[1] == extractor.info.vector_width and text_vectors.dtype == np.float16
    for ours, theirs in [(image_vectors, own.image_embeds), (text_vectors, own.text_embeds)]:
        np.testing.assert_allclose(cosines(ours, theirs), 1, atol=tolerance)
        np.testing.assert_allclose(ours, theirs, atol=3 * tolerance)
        assert (theirs[0] - theirs[1:]).abs().amax(1).min() > 3e-2  # so that a mix-up would show
    logits = extractor.logit_scale * own.image_embeds @ own.text_embeds.T
    torch.testing.assert_close(logits, own.logits_per_image, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_regions_cover_the_whole_image_as_a_grid_or_at_given_boxes(family, tmp_path):
    weights = str(write_dual_encoder(tmp_path, family))
    extractor, plain = SiglipExtractor(weights, grid="2x3"), EncoderExtractor(weights, grid="2x3")
    on_grid = extract(extractor)
    for boxes in [(), [[[0, 0, 0.1, 1], [0.5, 0.5, 1, 1]]] * 3]:
        for ours, expected, other in zip(
            extract(extractor, boxes), extract(plain, boxes), on_grid, strict=True
        ):
            np.testing.assert_allclose(ours.features, expected.features, atol=0.06)
            np.testing.assert_array_equal(ours.boxes, expected.boxes)
            np.testing.assert_array_equal(ours.vector, other.vector)
    assert extractor_of_model("model", extractor.info, {}).info == extractor.info


def test_a_repeated_text_is_encoded_once(tmp_path):
    extractor, batches = SiglipExtractor(str(write_dual_encoder(tmp_path))), []
    singly = {text: next(extractor.embed_texts([text])) for text in TEXTS}
    encode, extractor._texts_per_batch = extractor.encoder.encode_texts, 3
    extractor.encoder.encode_texts = lambda texts: batches.append(texts) or encode(texts)
    texts = [TEXTS[number] for number in (0, 0, 1, 2, 0, 3, 1, 3)]
    np.testing.assert_allclose(
        list(extractor.embed_texts(texts)), [singly[text] for text in texts], atol=0.01
    )
    assert batches == [TEXTS[:3], TEXTS[3:]]


def test_a_missing_text_tower_is_named(tmp_path, text_checkpoint):
    transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)).save_pretrained(
        tmp_path / "vision"
    )
    file = write_dual_encoder(tmp_path / "halved") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if "text_" not in name}, file)
    for file in write_dual_encoder(tmp_path / "mute", "clip").glob("tokenizer*"):
        file.unlink()
    for weights, message in [
        (tmp_path / "vision", "type siglip_vision_model has no text tower"),
        (text_checkpoint, "type bert has no text tower"),
        (tmp_path / "halved", "lacks text_model.* of its text tower"),
        (tmp_path / "mute", "lacks the tokenizer of its text tower"),
    ]:
        with pytest.raises(InputError, match=message):
            SiglipExtractor(str(weights))
    with pytest.raises(InputError, match="hold only at 32"):
        SiglipExtractor(str(write_dual_encoder(tmp_path / "whole")), image_size=64)
