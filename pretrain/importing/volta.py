"""VOLTA's ViLBERT: a PyTorch checkpoint, with its config from VOLTA's repository."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pretrain.common.errors import first_few
from pretrain.common.files import read_json, read_text, validating
from pretrain.importing import conversion
from pretrain.model.config import ModelConfig
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.bottom_up.foreign import read_tensors

log = logging.getLogger(__name__)

_MAX_TOKENS = 38  # as in its pretraining
# VOLTA's default for each of these is also the one value that we can express.
_FIXED_SETTINGS = {
    "bert_model": "bert-base-uncased",
    "hidden_act": "gelu",
    "v_hidden_act": "gelu",
    "image_embeddings": "vilbert",
    "fusion_method": "mul",
    "fusion_act": "relu",
    "norm_embeddings": False,
    "shared_sublayers": [],
}
_SIZES = {
    "text_width": "hidden_size",
    "text_heads": "num_attention_heads",
    "text_ffn": "intermediate_size",
    "visual_width": "v_hidden_size",
    "visual_heads": "v_num_attention_heads",
    "visual_ffn": "v_intermediate_size",
    "co_width": "pooler_size",
    "positions": "max_position_embeddings",
    "segments": "type_vocab_size",
}
_MODULES = {
    "text_embedding.words": "bert.embeddings.word_embeddings",
    "text_embedding.positions": "bert.embeddings.position_embeddings",
    "text_embedding.segments": "bert.embeddings.token_type_embeddings",
    "text_embedding.norm": "bert.embeddings.LayerNorm",
    "region_embedding.features": "bert.v_embeddings.image_embeddings",
    "region_embedding.boxes": "bert.v_embeddings.image_location_embeddings",
    "region_embedding.norm": "bert.v_embeddings.LayerNorm",
    "text_pooler": "bert.t_pooler.dense",
    "visual_pooler": "bert.v_pooler.dense",
    "token": "cls.predictions",
    "token_transform.0": "cls.predictions.transform.dense",
    "token_transform.2": "cls.predictions.transform.LayerNorm",
    "region_transform.0": "cls.imagePredictions.transform.dense",
    "region_transform.2": "cls.imagePredictions.transform.LayerNorm",
    "region_decoder": "cls.imagePredictions.decoder_dict.0",
    "matching_decoder": "cls.bi_seq_relationship",
}
_LAYER_PARTS = {
    "qkv": ["attention_self.{}query", "attention_self.{}key", "attention_self.{}value"],
    "output.project": ["attention_output.{}dense"],
    "output.norm": ["attention_output.{}LayerNorm"],
    "feed_forward.expand": ["intermediate.{}dense"],
    "feed_forward.output.project": ["output.{}dense"],
    "feed_forward.output.norm": ["output.{}LayerNorm"],
}


def import_volta(source: Path, config_file: Path, vocabulary_file: Path | None) -> conversion.ImportedModel:
    config = _model_config(config_file)
    tensors = {name.removeprefix("module."): tensor for name, tensor in read_tensors(source).items()}
    _, width = conversion.shape_in(source, tensors, f"{_MODULES['region_embedding.features']}.weight")
    has_heads, classes = any(name.startswith("cls.") for name in tensors), 0
    if has_heads:
        classes, _ = conversion.shape_in(source, tensors, f"{_MODULES['region_decoder']}.weight")
    if vocabulary_file:
        tokenizer = conversion.bert_tokenizer(read_text(vocabulary_file), vocabulary_file)
    else:
        tokenizer = Tokenizer.of_checkpoint(config.text_checkpoint)
    tensors.pop("cls.predictions.decoder.weight", None)  # the word embeddings again
    if skipped := [name for name in tensors if name.startswith("clfs_dict.")]:
        log.warning("VOLTA's task heads are not ours, and are left out: %s", first_few(skipped))
        tensors = {name: tensor for name, tensor in tensors.items() if name not in skipped}
    shapes = conversion.parameter_shapes(config, tokenizer, width, classes)
    weights = conversion.converted(source, str(config_file), tensors, shapes, partial(_volta_names, config))
    # Its class 0 is a match, as our class 1 is.
    weights |= {name: rows.flip(0) for name, rows in weights.items() if name.startswith("matching_decoder.")}
    head = {} if has_heads else {"heads": False}
    return conversion.ImportedModel(config, tokenizer, weights, "pretraining", head)


def _sublayers(config: ModelConfig) -> dict[str, list[int]]:
    """VOLTA's number for the attention of each of our layers. Its feed-forward part has the next."""
    start = 2 * (config.text_layers - config.visual_layers)
    crossing = [start + 4 * block for block in range(config.visual_layers)]
    visual = [number + 2 for number in crossing]
    return {"text_layers": [*range(0, start, 2), *visual], "visual_layers": visual, "co_attention": crossing}


def _model_config(path: Path) -> ModelConfig:
    settings = _FIXED_SETTINGS | {"layer_norm_eps": 1e-12} | read_json(path, dict[str, Any])
    conversion.require_settings(path, ((key, settings[key], ours) for key, ours in _FIXED_SETTINGS.items()))
    with validating(f"{path}: its sublayers"):
        depths = [
            len(TypeAdapter(list).validate_python(settings.get(f"t{to}_attn_sublayers"))) for to in "tv"
        ]
        keys = ("attn_hidden_size", "num_attention_heads", "v_num_attention_heads")
        widths, heads, visual_heads = (
            TypeAdapter(dict[int, int]).validate_python(settings.get(f"sublayer2{key}", {})) for key in keys
        )
    others = {
        "text_layers": depths[0],
        "visual_layers": depths[1],
        "norm_epsilon": settings["layer_norm_eps"],
    }
    others["co_heads"] = heads.get(2 * (depths[0] - depths[1]), settings.get("num_attention_heads"))
    config = conversion.model_config(path, settings, _SIZES, **others, max_tokens=_MAX_TOKENS)
    text, visual, crossing = _sublayers(config).values()
    layout = {"tt_attn": text, "tv_attn": crossing, "vt_attn": crossing, "vv_attn": visual}
    rules = [
        *((f"{key}_sublayers", settings.get(f"{key}_sublayers"), ours) for key, ours in layout.items()),
        ("add_global_imgfeat", settings.get("add_global_imgfeat"), "first"),
        ("pooler_size", config.co_width, widths.get(crossing[0], config.text_width)),
    ]
    streams = (text, heads, config.text_heads), (visual, visual_heads, config.visual_heads)
    for numbers, given, usual in streams:
        for n in numbers + crossing:  # no tensor's shape shows the number of heads
            ours = config.co_heads if n in crossing else usual
            rules.append((f"the number of heads in sublayer {n}", given.get(n, usual), ours))
    conversion.require_settings(path, rules)
    return config


def _volta_names(config: ModelConfig, parameter: str) -> list[str]:
    module, _, kind = parameter.removeprefix("backbone.").replace("token_bias", "token.bias").rpartition(".")
    if not (found := conversion.IN_LAYER.fullmatch(module)):
        return [f"{_MODULES[module]}.{kind}"]
    attention = _sublayers(config)[found["stack"]][int(found["number"])]
    number = attention + found["part"].startswith("feed_forward")
    side = "v_" if "visual_" in module else ""
    return [f"bert.encoder.layer.{number}.{part.format(side)}.{kind}" for part in _LAYER_PARTS[found["part"]]]
