"""The Transformer encoder in torch, and its start from a pretrained BERT. See `sgparse.model.encoder`.

Axes:  B sentences   T words   D a width
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from sgparse.model.encoder import GELU_SLOPE, HEAD_WIDTH, NORM_EPSILON, sum_pieces
from sgparse.model.sentences import MAX_WORDS
from sgparse.model.weights import quantise

_TYPICAL_CAPTIONS = [
    "a man in a red shirt rides a horse",
    "two white cups are on the table near a small window",
]


class Layer(nn.Module):
    """A BERT layer that also attends to two learned states."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.memory = nn.Parameter(torch.zeros(2, width))
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.norm = nn.LayerNorm(width, NORM_EPSILON)

    def forward(self, states_BTD: Tensor) -> Tensor:
        size, length, _ = states_BTD.shape
        words, memory = self.qkv(torch.cat([states_BTD.flatten(0, 1), self.memory])).split([size * length, 2])
        extended = torch.cat([words.view(size, length, -1), memory.expand(size, -1, -1)], dim=1)
        queries, keys, values = extended.float().unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        with torch.autocast("cpu", enabled=False):  # products this small are slower in bfloat16
            attended = F.scaled_dot_product_attention(queries[:, :, :length], keys, values)
        states_BTD = self.attention_norm(states_BTD + self.merge(attended.transpose(1, 2).flatten(2)))
        hidden_BTD = F.silu(GELU_SLOPE * self.up(states_BTD)) / GELU_SLOPE
        return self.norm(states_BTD + self.down(hidden_BTD))

    @torch.no_grad()
    def prune(self, hidden_ND: Tensor, count: int) -> None:
        """Keep the hidden units that most vary the output, judged by their values on some words."""
        kept = (hidden_ND.std(dim=0) * self.down.weight.norm(dim=0)).topk(count).indices
        self.down.bias.add_(self.down.weight @ hidden_ND.mean(dim=0).index_fill(0, kept, 0))
        self.down.weight = nn.Parameter(self.down.weight[:, kept])
        self.up.weight, self.up.bias = nn.Parameter(self.up.weight[kept]), nn.Parameter(self.up.bias[kept])


class EncoderModel(nn.Module):
    """The encoder. Its pieces' embeddings are frozen, so that words unseen in training keep their places."""

    pieces: Tensor
    piece_scales: Tensor

    def __init__(self, pieces: int, width: int, hidden: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("pieces", torch.zeros(pieces, width, dtype=torch.int8))
        self.register_buffer("piece_scales", torch.zeros(pieces))
        self.positions = nn.Parameter(torch.zeros(MAX_WORDS, width))
        self.norm = nn.LayerNorm(width, NORM_EPSILON)
        self.layers = nn.Sequential(*(Layer(width, hidden) for _ in range(layers)))
        self.output = nn.Linear(width, outputs)
        nn.init.normal_(self.output.weight, std=0.002)  # small, so that it upsets no LSTM that is trained
        nn.init.zeros_(self.output.bias)

    def forward(self, pieces: Sequence[Sequence[int]], sentences: int) -> Tensor:
        table, scales = self.pieces.numpy(), self.piece_scales.numpy()
        vectors = torch.from_numpy(np.array([sum_pieces(table, scales, rows) for rows in pieces]))
        vectors_BTD = vectors.unflatten(0, (sentences, -1))
        return self.output(self.layers(self.norm(vectors_BTD + self.positions[: vectors_BTD.shape[1]])))

    @torch.no_grad()
    def prune(self, sentences: Sequence[Sequence[Sequence[int]]], hidden: int) -> None:
        """Narrow the feed-forward layers, which take most of the parser's time."""
        layers = [layer for layer in self.layers if isinstance(layer, Layer)]
        seen: dict[nn.Module, list[Tensor]] = {layer.down: [] for layer in layers}
        hooks = [down.register_forward_pre_hook(lambda m, x: seen[m].append(x[0][0])) for down in seen]
        for pieces in sentences:
            self(pieces, 1)
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.prune(torch.cat(seen[layer.down]), min(hidden, len(layer.up.bias)))


@torch.no_grad()
def pretrained_encoder(name: str, pieces: Sequence[str], layers: int, outputs: int) -> EncoderModel:
    """The first `layers` of the uncased BERT-style model of this name or folder."""
    from transformers import AutoModel, AutoTokenizer  # slow to import, and needed only here

    tokenizer, bert = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    config, embeddings = bert.config, bert.embeddings
    if config.hidden_size != HEAD_WIDTH * config.num_attention_heads:
        raise ValueError(f"{name} must have attention heads of width {HEAD_WIDTH}, as MiniLM has")
    sources = bert.encoder.layer[:layers]
    model = EncoderModel(len(pieces), config.hidden_size, config.intermediate_size, len(sources), outputs)
    table = embeddings.word_embeddings.weight[tokenizer.convert_tokens_to_ids(list(pieces))]
    model.pieces, model.piece_scales = map(torch.from_numpy, quantise(table.numpy()))
    positions = embeddings.position_embeddings.weight[1 : MAX_WORDS + 1]  # [CLS] had the first
    model.positions.copy_(positions + embeddings.token_type_embeddings.weight[0])
    model.norm.load_state_dict(embeddings.LayerNorm.state_dict())
    states = [
        bert(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states
        for text in _TYPICAL_CAPTIONS
    ]
    for number, (layer, source) in enumerate(zip(model.layers, sources, strict=True)):
        memory = torch.stack([each[number][0, [0, -1]] for each in states]).mean(dim=0)
        layer.load_state_dict({"memory": memory, **_layer_state(source)})
    return model


def _layer_state(layer: Any) -> dict[str, Tensor]:
    attention = layer.attention.self
    parts = {
        "qkv": [attention.query, attention.key, attention.value],
        "merge": [layer.attention.output.dense],
        "attention_norm": [layer.attention.output.LayerNorm],
        "up": [layer.intermediate.dense],
        "down": [layer.output.dense],
        "norm": [layer.output.LayerNorm],
    }
    return {
        f"{name}.{kind}": torch.cat([getattr(module, kind) for module in modules])
        for name, modules in parts.items()
        for kind in ("weight", "bias")
    }


def load_piece_vectors(encoder: str, width: int) -> tuple[list[str], NDArray[np.int8]]:
    """The WordPieces of an uncased BERT-style model, and their vectors, made small enough to ship."""
    from transformers import AutoModel, AutoTokenizer  # slow to import, and needed only here

    rows = AutoTokenizer.from_pretrained(encoder).get_vocab()
    pieces = sorted(piece for piece in rows if re.fullmatch(r"(##)?[a-z0-9]+|[,;:&/']", piece))
    embeddings = AutoModel.from_pretrained(encoder).get_input_embeddings().weight.detach().numpy()
    return pieces, compress(embeddings[[rows[piece] for piece in pieces]], width)


def compress(vectors: NDArray[np.floating], width: int) -> NDArray[np.int8]:
    """The leading principal components, as int8. The scale is not kept: look-up normalises."""
    centred = vectors.astype(np.float64) - vectors.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    reduced = centred @ axes[:, ::-1][:, :width]
    return np.round(reduced * (127 / np.abs(reduced).max())).astype(np.int8)
