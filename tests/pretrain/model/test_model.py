from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
import yaml

from pretrain.common.errors import InputError
from pretrain.model.backbone import ErnieVil
from pretrain.model.bert import start_text_stream
from pretrain.model.config import ModelConfig
from pretrain.model.packing import pack_regions, pack_text
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.recipes.reader import shipped_recipes
from tests.support import MICRO_MODEL, extractor_info, random_regions, write_text_checkpoint

TEXTS = ["A woman is putting her little white cat on top of a brown car.", "a red star"]


def shipped_config(name):
    return ModelConfig(**yaml.safe_load(shipped_recipes("pretrain.recipes")[name].read_text())["model"])


@pytest.mark.parametrize(
    ("name", "backbone", "total"), [("base", 235_707_392, 239_024_765), ("large", 565_031_936, 568_808_829)]
)
def test_parameter_counts(name, backbone, total):
    info = replace(extractor_info(), feature_width=2048, class_count=1601)
    tokenizer = Tokenizer.of_checkpoint("google-bert/bert-base-uncased")
    with torch.device("meta"):
        model = PretrainingModel(shipped_config(name), tokenizer, info)
    assert sum(parameter.numel() for parameter in model.backbone.parameters()) == backbone
    assert sum(parameter.numel() for parameter in model.parameters()) == total


def assert_text_layers_reproduce_their_checkpoint(config):
    tokenizer = Tokenizer.of_checkpoint(config.text_checkpoint)
    backbone = ErnieVil(config, tokenizer.size, feature_width=8).eval()
    start_text_stream(backbone, config)
    tokens = tokenizer.encode(TEXTS, 36)
    inputs = transformers.AutoTokenizer.from_pretrained(config.text_checkpoint)(
        TEXTS, padding=True, truncation=True, max_length=36, return_tensors="pt"
    )
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(config.text_checkpoint)(
            **inputs, output_hidden_states=True
        )
        ours = backbone.encode_text(pack_text(tokens.ids, tokens.lengths))
    theirs = states.hidden_states[config.text_layers - config.visual_layers][inputs.attention_mask.bool()]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_base_reproduces_bert_up_to_the_first_co_attention_block():
    assert_text_layers_reproduce_their_checkpoint(replace(shipped_config("base"), norm_epsilon=1e-12))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Ernie", {"type_vocab_size": 4, "use_task_id": True}),
        ("Roberta", {"type_vocab_size": 1, "pad_token_id": 0}),
        ("Electra", {"embedding_size": 16}),
    ],
)
def test_other_bert_shaped_checkpoints(tmp_path, family, settings):
    write_text_checkpoint(tmp_path, family, **settings)
    config = ModelConfig(**MICRO_MODEL, text_checkpoint=str(tmp_path), norm_epsilon=1e-12)
    assert_text_layers_reproduce_their_checkpoint(config)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("Bert", {"num_attention_heads": 4}, "text_heads 4"),
        ("Bert", {"num_hidden_layers": 2}, "text_layers 2"),
        ("Bert", {"hidden_act": "relu"}, "GELU"),
        ("Electra", {"embedding_size": 8}, "no place for embeddings_project"),
    ],
)
def test_a_checkpoint_that_would_compute_something_else_is_refused(
    tmp_path, tokenizer, family, settings, message
):
    config = ModelConfig(
        **MICRO_MODEL, text_checkpoint=str(write_text_checkpoint(tmp_path, family, **settings))
    )
    with pytest.raises(InputError, match=message):
        start_text_stream(ErnieVil(config, tokenizer.size, 8), config)


def test_reduced_word_embeddings_keep_the_words_likenesses(text_checkpoint, tokenizer):
    config = ModelConfig(
        **MICRO_MODEL | {"text_width": 12}, text_checkpoint=str(text_checkpoint), text_init="words"
    )
    backbone = ErnieVil(config, tokenizer.size, 8)
    start_text_stream(backbone, config)
    source = transformers.AutoModel.from_pretrained(text_checkpoint).get_input_embeddings().weight
    distances = [torch.pdist(words.detach()) for words in (source, backbone.text_embedding.words.weight)]
    assert np.corrcoef(*distances)[0, 1] > 0.9


def test_the_image_token_is_the_mean_of_the_visible_regions_or_the_pooled_map():
    rng = np.random.default_rng(0)
    images = [random_regions(rng, count=3), random_regions(rng, count=1)]
    hidden = np.array([False, True, False, True])
    mean, pooled = (pack_regions(images, kind, hidden) for kind in ("mean", "pooled"))

    np.testing.assert_allclose(mean.features[0], images[0].features[[0, 2]].mean(0), atol=1e-3)
    np.testing.assert_array_equal(pooled.features[[0, 4]], [image.pooled for image in images])
    assert not mean.features[[2, 4, 5]].any()
    x1, y1, x2, y2 = images[0].boxes[1]
    expected = [x1 / 640, y1 / 480, x2 / 640, y2 / 480, (x2 - x1) * (y2 - y1) / (640 * 480)]
    np.testing.assert_allclose(mean.boxes[[0, 2]], [[0, 0, 1, 1, 1], expected], atol=1e-6)


def test_the_mean_of_the_largest_features_does_not_overflow():
    image = random_regions(np.random.default_rng(0), count=36)
    image.features[:] = 60_000
    np.testing.assert_allclose(pack_regions([image], "mean").features[0], 60_000, rtol=1e-3)


def test_special_tokens_in_a_caption_stay_text(tokenizer):
    ids = tokenizer.encode(["a [MASK] [SEP] star"], 36).ids
    assert tokenizer.mask_id not in ids and ids[-1] not in ids[:-1]


def test_a_saved_model_loads_as_it_was(tokenizer, tmp_path):
    model = PretrainingModel(ModelConfig(**MICRO_MODEL), tokenizer, extractor_info())
    model.save_pretrained(tmp_path)
    loaded = PretrainingModel.from_pretrained(tmp_path)
    assert (loaded.config, loaded.extractor, loaded.training) == (model.config, model.extractor, False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    np.testing.assert_equal(loaded.tokenizer.encode(TEXTS, 9), tokenizer.encode(TEXTS, 9))

    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    with pytest.raises(InputError, match=r"model\.safetensors: is damaged"):
        PretrainingModel.from_pretrained(tmp_path)
