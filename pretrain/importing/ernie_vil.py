"""Baidu's ERNIE-ViL: a released archive, or a checkpoint of the official fine-tuning."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import read_text, reading, validating
from pretrain.importing import conversion
from pretrain.importing.archives import read_parameter, read_release
from pretrain.model.config import ModelConfig

log = logging.getLogger(__name__)

# For each task, our layers, and the official weight and bias of each.
HEADS = {
    "vqa": {"answer_hidden": ("vqa_fc_w_0", "vqa_fc_b_0"), "answer_decoder": ("vqa_fc_w_1", "vqa_fc_b_1")},
    "retrieval": {"matching_decoder": ("match_fc.w_0", "match_fc.b_0")},
    "grounding": {"region_scorer": ("cls_seq_label_vl_out_w", "cls_seq_label_vl_out_b")},
    "vcr": {
        "answer_scorer": ("vcr_qa_fc.w_0", "vcr_qa_fc.b_0"),
        "rationale_scorer": ("vcr_qar_fc.w_0", "vcr_qar_fc.b_0"),
    },
}
_TASK_OF = {file: task for task, layers in HEADS.items() for files in layers.values() for file in files}
# Matched in full, as the optimizer's state lies beside each weight under a longer name.
_BACKBONE_FILE = re.compile(
    r"(word|pos|sent)_embedding|(encoder_(v|co)?layer_\w+|(vl_)?pre_encoder|image_(emb|loc)|pooled_fc_(text|image))"
    r"(\.[wb]_0|_layer_norm_(scale|bias))"
)
_SIZES = {
    "text_layers": "num_hidden_layers",
    "text_width": "hidden_size",
    "text_heads": "num_attention_heads",
    "visual_width": "v_hidden_size",
    "visual_heads": "v_num_attention_heads",
    "visual_ffn": "v_intermediate_size",
    "co_width": "co_hidden_size",
    "co_heads": "co_num_attention_heads",
    "positions": "max_position_embeddings",
    "segments": "sent_type_vocab_size",
}
_MODULES = {
    "text_embedding.words": "word_embedding",
    "text_embedding.positions": "pos_embedding",
    "text_embedding.segments": "sent_embedding",
    "text_embedding.norm": "pre_encoder",
    "region_embedding.features": "image_emb",
    "region_embedding.boxes": "image_loc",
    "region_embedding.norm": "vl_pre_encoder",
    "text_pooler": "pooled_fc_text",
    "visual_pooler": "pooled_fc_image",
}
_STACKS = {
    "text_layers": "encoder_layer",
    "visual_layers": "encoder_vlayer",
    "co_attention": "encoder_colayer",
}
_LAYER_PARTS = {
    "qkv": "multi_head_att_query_fc",
    "output.project": "multi_head_att_output_fc",
    "output.norm": "post_att",
    "feed_forward.expand": "ffn_fc_0",
    "feed_forward.output.project": "ffn_fc_1",
    "feed_forward.output.norm": "post_ffn",
}


def import_ernie_vil(
    source: Path, config_file: Path | None, vocabulary_file: Path | None, answers: list[str], task: str | None
) -> conversion.Imported:
    """`task` is one of `HEADS`, or "none"; by default, that of the head among the files."""
    files = read_release(
        source,
        lambda name: _BACKBONE_FILE.fullmatch(name) or name in _TASK_OF or name.endswith((".json", ".txt")),
    )
    folders = sorted({path.parent for path in files if _BACKBONE_FILE.fullmatch(path.name)})
    if len(folders) != 1:
        held = f"several models ({first_few(folders)})" if folders else "no parameters of ERNIE-ViL"
        raise InputError(f"{source}: holds {held}")
    [folder] = folders

    def companion(given: Path | None, pattern: str, flag: str) -> tuple[str, Path]:
        if given:
            return read_text(given), given
        found = [path for path in files if path.parent in (folder, folder.parent) and path.match(pattern)]
        if len(found) != 1:
            raise InputError(
                f"{source}: holds {len(found) or 'no'} {pattern}; give the release's with {flag}"
            )
        with reading(place := Path(f"{source}/{found[0]}")):
            return files[found[0]].decode("utf-8-sig"), place

    config = _model_config(*companion(config_file, "*.json", "--config"))
    tokenizer = conversion.bert_tokenizer(*companion(vocabulary_file, "vocab.txt", "--vocabulary"))
    names = sorted(path.name for path in files if path.parent == folder)
    tasks = [task] if task else sorted({_TASK_OF[name] for name in names if name in _TASK_OF})
    if len(tasks) > 1:
        raise InputError(f"{source}: holds heads for {', '.join(tasks)}; choose one with --head")
    [task] = tasks or ["none"]
    if (task == "vqa") != bool(answers):
        raise InputError(
            f"{source}: --answers, such as trainval_label2ans.pkl, must be given for a VQA head alone"
        )

    def take(name: str) -> Tensor:
        values = read_parameter(files.pop(folder / name), f"{source}: {name}")
        return torch.from_numpy((values if name.endswith("_embedding") else values.T).copy())  # [out, in]

    tensors = {name: take(name) for name in names if _BACKBONE_FILE.fullmatch(name)}
    head = {name: take(name) for name in names if _TASK_OF.get(name) == task}
    if skipped := [name for name in names if folder / name in files]:
        log.info("skipped %d files that are no weights of this model: %s", len(skipped), first_few(skipped))
    _, width = conversion.shape_in(source, tensors, "image_emb.w_0")
    shapes = conversion.parameter_shapes(config, tokenizer, width)
    weights = conversion.converted(source, "the config and the vocabulary", tensors, shapes, _official_names)
    if task not in HEADS:
        return conversion.Imported(config, tokenizer, weights, "pretraining", {"heads": False})
    weights |= _head_weights(source, task, head, config, len(answers))
    return conversion.Imported(config, tokenizer, weights, task, {"answers": answers} if answers else {})


def _model_config(text: str, place: Path) -> ModelConfig:
    with validating(place):
        settings = TypeAdapter(dict[str, Any]).validate_json(text)
    blocks = len(ids) if isinstance(ids := settings.get("v_biattention_id"), list) else 1
    config = conversion.model_config(place, settings, _SIZES, visual_layers=blocks)
    config.text_ffn = 4 * config.text_width
    layout = {
        "v_biattention_id": list(range(blocks)),
        "t_biattention_id": list(range(config.text_layers - blocks, config.text_layers)),
        "hidden_act": "gelu",
    }
    conversion.require_settings(place, ((key, settings.get(key), ours) for key, ours in layout.items()))
    return config


def _official_names(parameter: str) -> list[str]:
    module, _, kind = parameter.removeprefix("backbone.").rpartition(".")
    ends = ("_layer_norm_scale", "_layer_norm_bias") if module.endswith("norm") else (".w_0", ".b_0")
    end = ends[kind == "bias"]
    if not (found := conversion.IN_LAYER.fullmatch(module)):
        return [_MODULES[module] + ("" if _MODULES[module].endswith("_embedding") else end)]
    layer = f"{_STACKS[found['stack']]}_{found['number']}"
    # Co-attention files a key or a value under the stream that asks for it; we, under the one it is made of.
    own, other = (layer + "_vl" * (found["side"] == side) for side in ("visual_", "text_"))
    keys_and_values = [f"{other}_multi_head_att_{role}_fc{end}" for role in ("key", "value")]
    return [f"{own}_{_LAYER_PARTS[found['part']]}{end}", *(keys_and_values if found["part"] == "qkv" else [])]


def _head_weights(
    source: Path, task: str, tensors: dict[str, Tensor], config: ModelConfig, answers: int
) -> dict[str, Tensor]:
    layers, width = HEADS[task], config.visual_width if task == "grounding" else config.co_width
    if task == "vcr" and set(tensors) in map(set, layers.values()):
        log.warning("%s has one of VCR's two heads, which will score both answers and rationales", source)
        by_suffix = {Path(name).suffix: tensor for name, tensor in tensors.items()}
        tensors = {name: by_suffix[Path(name).suffix] for pair in layers.values() for name in pair}
    sizes = {"answer_hidden": (2 * width, width), "answer_decoder": (answers, 2 * width)}
    names: dict[str, list[str]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, (weight, bias) in layers.items():
        shape = sizes.get(layer, (1, width))
        names |= {f"{layer}.weight": [weight], f"{layer}.bias": [bias]}
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    what = f"a {task} head{f' of {answers:,} answers' if answers else ''} (--head none leaves it out)"
    weights = conversion.converted(source, what, tensors, shapes, names.__getitem__)
    if task == "retrieval":  # our score is the second output less the first
        return {name: torch.cat([torch.zeros_like(row), row]) for name, row in weights.items()}
    return weights
