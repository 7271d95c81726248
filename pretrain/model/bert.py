"""Starting the text stream from a BERT-shaped transformers checkpoint."""

import logging
from typing import Any

import torch
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.hub import is_cached, loading, quiet_transformers
from pretrain.model.backbone import ErnieVil
from pretrain.model.config import ModelConfig

log = logging.getLogger(__name__)

_REDUCED_WORDS_STD = 0.05

# Our name within a layer, and the checkpoint's tensors that make it up.
_LAYER_PARTS = {
    "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
    "attention_output.project": ["attention.output.dense"],
    "attention_output.norm": ["attention.output.LayerNorm"],
    "feed_forward.expand": ["intermediate.dense"],
    "feed_forward.output.project": ["output.dense"],
    "feed_forward.output.norm": ["output.LayerNorm"],
}


@torch.no_grad()
def start_text_stream(backbone: ErnieVil, config: ModelConfig) -> None:
    """Copy as much of `config.text_checkpoint` into the text stream as `config.text_init` asks for."""
    if config.text_init == "none":
        return
    name = config.text_checkpoint
    with loading(name):
        source, report = quiet_transformers().AutoModel.from_pretrained(
            name,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            local_files_only=is_cached(name, "model.safetensors", "pytorch_model.bin"),
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{name}: the checkpoint lacks {missing[0]}")

    words = backbone.text_embedding.words.weight
    source_words = source.get_input_embeddings().weight[: len(words)]
    if len(source_words) < len(words):
        raise InputError(f"{name}: its tokenizer has {len(words)} tokens, its weights {len(source_words)}")
    if config.text_init == "words":
        words.copy_(_principal_components(source_words, words.shape[1], name))
        log.info("word embeddings start from %s", name)
    else:
        _check_shape(source, config)
        words.copy_(source_words)
        _copy_stream(source, backbone, config)
        log.info("the text stream starts from the first %d layers of %s", config.text_layers, name)


def _principal_components(vectors: Tensor, width: int, name: str) -> Tensor:
    """Reduce word embeddings to `width` by PCA."""
    if vectors.shape[1] < width:
        raise InputError(f"{name}: its word embeddings are narrower than model.text_width {width}")
    centred = (vectors - vectors.mean(0)).double()
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -width:]
    # An eigenvector's sign depends on the linear algebra library; a run should not.
    axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    reduced = centred @ axes
    return reduced * (_REDUCED_WORDS_STD / reduced.std())


def _check_shape(source: Any, config: ModelConfig) -> None:
    """Refuse a checkpoint that the text stream cannot hold exactly."""
    name, theirs = config.text_checkpoint, source.config
    known = ("embeddings.word_", "embeddings.position_", "embeddings.token_type_", "embeddings.task_type_")
    known_parts = ["embeddings.LayerNorm.", *(part for parts in _LAYER_PARTS.values() for part in parts)]
    for key, _ in source.named_parameters():
        if not key.startswith((*known, "pooler.")) and not any(part in key for part in known_parts):
            raise InputError(f"{name}: is not BERT-shaped: the text stream has no place for {key}")
    if theirs.hidden_act != "gelu" or getattr(theirs, "is_decoder", False):
        raise InputError(f"{name}: is not BERT-shaped: it must be an encoder with the GELU activation")
    for key, ours, value in [
        ("text_width", config.text_width, theirs.hidden_size),
        ("text_heads", config.text_heads, theirs.num_attention_heads),
        ("text_ffn", config.text_ffn, theirs.intermediate_size),
        ("text_layers", config.text_layers, min(config.text_layers, theirs.num_hidden_layers)),
    ]:
        if ours != value:
            raise InputError(
                f"{name} needs --model.{key} {value}, not {ours}; or pass --model.text_init words"
            )


def _copy_stream(source: Any, backbone: ErnieVil, config: ModelConfig) -> None:
    ours, theirs = backbone.text_embedding, source.embeddings
    first = getattr(theirs, "padding_idx", -1) + 1  # RoBERTa counts positions from just past its padding id
    positions = theirs.position_embeddings.weight[first : first + config.positions]
    segments = theirs.token_type_embeddings.weight[: config.segments]
    if hasattr(theirs, "task_type_embeddings"):  # ERNIE adds task 0's vector to every token
        segments = segments + theirs.task_type_embeddings.weight[0]
    ours.positions.weight[: len(positions)] = positions
    ours.segments.weight[: len(segments)] = segments
    ours.norm.load_state_dict(theirs.LayerNorm.state_dict())

    for layer, source_layer in zip(backbone.text_layers, source.encoder.layer, strict=False):
        tensors = source_layer.state_dict()
        layer.load_state_dict(
            {
                f"{name}.{kind}": torch.cat([tensors[f"{part}.{kind}"] for part in parts])
                for name, parts in _LAYER_PARTS.items()
                for kind in ("weight", "bias")
            }
        )
