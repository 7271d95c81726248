"""Deep modular co-attention networks (Yu et al., CVPR 2019), on packed rows."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from finetune.vqa.models.base import Encoded
from finetune.vqa.models.inputs import packed, pooled
from finetune.vqa.models.words import WordModel, WordModelConfig
from pretrain.model.attention import attend, split_heads
from pretrain.model.config import Dropout
from pretrain.model.packing import Grid, RegionInput, TextInput
from pretrain.model.primitives import QuickDropout


@dataclass
class McanConfig(WordModelConfig):
    """The `model` keys of MCAN, whose defaults are the paper's."""

    layer: Literal["id-ga", "sa-ga", "sa-sga"] = "sa-sga"
    """What a layer does to the question (nothing, or self-attention) and to the regions (attention
    guided by the question, or self-attention before that)."""
    arrangement: Literal["stacking", "encoder-decoder"] = "encoder-decoder"
    """Each region layer is guided by the question layer beside it, or by the last one."""
    layers: PositiveInt = 6
    width: PositiveInt = 512
    heads: PositiveInt = 8
    ffn: PositiveInt = 2048
    reduction_width: PositiveInt = 512
    fused_width: PositiveInt = 1024
    dropout: Dropout = 0.1

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")


class Norm(nn.LayerNorm):
    """Layer norm with the unbiased deviation, as released: a constant factor on torch's."""

    def forward(self, rows: Tensor) -> Tensor:
        width = rows.shape[-1]
        return F.layer_norm(rows, (width,), self.weight * math.sqrt(1 - 1 / width), self.bias, eps=1e-12)


class AddAndNorm(nn.Module):
    """The end of a sublayer: project, drop out, add the input, and apply MCAN's own `Norm`."""

    def __init__(self, inner_width: int, config: McanConfig) -> None:
        super().__init__()
        self.project = nn.Linear(inner_width, config.width)
        self.dropout = QuickDropout(config.dropout)
        self.norm = Norm(config.width)

    def forward(self, inner: Tensor, residual: Tensor) -> Tensor:
        return self.norm(residual + self.dropout(self.project(inner)))


class Attention(nn.Module):
    """Multi-head attention from packed rows to those of a source, with its residual and norm."""

    def __init__(self, config: McanConfig) -> None:
        super().__init__()
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * config.width)
        self.output = AddAndNorm(config.width, config)
        self.heads, self.dropout = config.heads, config.dropout

    def forward(self, rows: Tensor, grid: Grid, source: Tensor, source_grid: Grid) -> Tensor:
        (queries,) = split_heads(self.query(rows), 1, self.heads)
        keys, values = split_heads(self.key_value(source), 2, self.heads)
        attended = attend(queries, keys, values, grid, source_grid, self.dropout if self.training else 0.0)
        return self.output(attended, rows)


def _expansion(inner_width: int, config: McanConfig) -> nn.Sequential:
    return nn.Sequential(nn.Linear(config.width, inner_width), nn.ReLU(), QuickDropout(config.dropout))


class Unit(nn.Module):
    """One layer: self-attention (SA), attention guided by the question (GA), or both (SGA)."""

    def __init__(self, config: McanConfig, *, attends_to_self: bool, guided: bool) -> None:
        super().__init__()
        self.own = Attention(config) if attends_to_self else None
        self.guided = Attention(config) if guided else None
        self.expand = _expansion(config.ffn, config)
        self.output = AddAndNorm(config.ffn, config)

    def forward(
        self, rows: Tensor, grid: Grid, guide: Tensor | None = None, guide_grid: Grid | None = None
    ) -> Tensor:
        if self.own:
            rows = self.own(rows, grid, rows, grid)
        if self.guided:
            rows = self.guided(rows, grid, guide, guide_grid)
        return self.output(self.expand(rows), rows)


class Reduction(nn.Module):
    """Reduces a stream's rows to one vector, by attention."""

    def __init__(self, config: McanConfig) -> None:
        super().__init__()
        self.expand = _expansion(config.reduction_width, config)
        self.score = nn.Linear(config.reduction_width, 1)
        self.project = nn.Linear(config.width, config.fused_width)

    def forward(self, rows: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        mean, weights = pooled(rows, self.score(self.expand(rows)), grid)
        return self.project(mean), weights


class Mcan(WordModel):
    """MCAN: self-attention over the question, and attention over the regions that it guides."""

    config_type = McanConfig
    spelling: ClassVar[dict[str, str]] = {r"""[.,'!?"()*#:;]""": "", "[-/]": " "}

    def build(self) -> tuple[int, int]:
        config: McanConfig = self.config
        self.build_reader(nn.LSTM, config.width)
        self.region_embedding = nn.Linear(self.extractor.feature_width, config.width)
        self.question_layers = nn.ModuleList(
            Unit(config, attends_to_self=True, guided=False)
            for _ in range(0 if config.layer == "id-ga" else config.layers)
        )
        self.region_layers = nn.ModuleList(
            Unit(config, attends_to_self=config.layer == "sa-sga", guided=True) for _ in range(config.layers)
        )
        self.question_reduction, self.region_reduction = Reduction(config), Reduction(config)
        self.fused_norm = Norm(config.fused_width)
        return config.fused_width, config.fused_width

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        text_grid, region_grid = text.layout.grid, regions.layout.grid
        words = packed(self.read(text), text_grid)
        guides = []
        for layer in self.question_layers:
            words = layer(words, text_grid)
            guides.append(words)
        if not guides or self.config.arrangement == "encoder-decoder":
            guides = [words] * len(self.region_layers)

        visual = self.region_embedding(regions.features.to(words.dtype))
        for layer, guide in zip(self.region_layers, guides, strict=True):
            visual = layer(visual, region_grid, guide, text_grid)
        question, _ = self.question_reduction(words, text_grid)
        image, attention = self.region_reduction(visual, region_grid)
        fused = self.fused_norm(question + image)
        return Encoded(fused, fused, attention)
