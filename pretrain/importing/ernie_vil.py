"""Importing Baidu's ERNIE-ViL from Paddle's files: a released archive, or an official fine-tuning's."""

import logging
import lzma
import math
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from pretrain.common.errors import InputError, first_few
from pretrain.common.files import read_text, reading, validating
from pretrain.importing import conversion
from pretrain.model.config import ModelConfig

log = logging.getLogger(__name__)

MAX_BYTES = 10 * 2**30  # the large model with its optimizer's state has 6.3 GiB
MAX_FILES = 100_000

_VARINT = rb"[\x80-\xff]{0,8}[\x01-\x7f]"
# Two versions and a count of sequence levels, all 0; the message's length; a float type; each dimension.
_HEADER = re.compile(rb"\0{16}.\0{3}\x08([\x04-\x06])((?:\x10%s){1,4})" % _VARINT, re.DOTALL)
_MESSAGE_START = 20
_DTYPES: dict[bytes, np.dtype] = {
    b"\x04": np.dtype("<f2"),
    b"\x05": np.dtype("<f4"),
    b"\x06": np.dtype("<f8"),
}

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


def read_release(source: Path, is_wanted: Callable[[str], object]) -> dict[Path, bytes]:
    """Read every visible file. Its content is left empty unless its last name `is_wanted`."""
    files, total = {}, 0
    try:
        with reading(source):
            for count, (name, size, read) in enumerate(_members(source)):
                if (total := total + size) > MAX_BYTES or count >= MAX_FILES:
                    raise InputError(
                        f"{source}: holds more than {MAX_BYTES >> 30} GiB or {MAX_FILES:,} files"
                    )
                if not name.name.startswith("."):
                    files[name] = read() if is_wanted(name.name) else b""
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{source}: is cut short, damaged or no tar archive; download it again") from error
    return files


def _members(source: Path) -> Iterator[tuple[Path, int, Callable[[], bytes]]]:
    """Yield each file's name and size, and a function that reads it."""
    if source.is_dir():
        for depth in ("*", "*/*", "*/*/*"):
            for path in filter(Path.is_file, source.glob(depth)):
                yield path.relative_to(source), path.stat().st_size, path.read_bytes
        return
    with tarfile.open(source) as tar:
        for member in tar:
            if member.isreg() and (file := tar.extractfile(member)):
                yield Path(member.name), member.size, file.read
        # tarfile stops in silence at a damaged header, and gzip checks its CRC only at the very end.
        if len(ending := tar.fileobj.read(2**24)) < tarfile.BLOCKSIZE or any(ending):
            raise tarfile.ReadError


def read_parameter(content: bytes, place: str) -> np.ndarray:
    """Decode a parameter file of Paddle's, as a read-only view of `content`."""
    start = _MESSAGE_START + int.from_bytes(content[16:_MESSAGE_START], "little")
    if not (header := _HEADER.fullmatch(content, 0, start)):
        raise InputError(f"{place}: is not a file of Paddle's with floating-point weights")
    sizes = re.findall(rb"\x10(%s)" % _VARINT, header[2])
    shape = [sum((byte & 0x7F) << 7 * n for n, byte in enumerate(size)) for size in sizes]
    length = start + _DTYPES[header[1]].itemsize * math.prod(shape)
    if len(content) != length:
        raise InputError(f"{place}: has {len(content):,} bytes, but its shape {shape} takes {length:,}")
    return np.frombuffer(content, _DTYPES[header[1]], offset=start).reshape(shape)


def import_ernie_vil(
    source: Path, config_file: Path | None, vocabulary_file: Path | None, answers: list[str], task: str | None
) -> conversion.ImportedModel:
    """Convert a release. `task` is one of `HEADS` or "none", and by default that of the files' head."""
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
        return conversion.ImportedModel(config, tokenizer, weights, "pretraining", {"heads": False})
    weights |= _head_weights(source, task, head, config, len(answers))
    return conversion.ImportedModel(config, tokenizer, weights, task, {"answers": answers} if answers else {})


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
