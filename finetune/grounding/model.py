"""ERNIE-ViL with a head that scores each region."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from finetune.model import ABSENT, ScoreHead, ScoringModel
from pretrain.common.errors import InputError
from pretrain.common.tensors import require_finite
from pretrain.model.arguments import checked_text
from pretrain.model.lazy_extractor import ImageLike
from pretrain.model.packing import RegionInput, TextInput


class Location(NamedTuple):
    """Where a phrase is in an image."""

    box: tuple[float, ...]
    """x1, y1, x2, y2 in the image's pixels."""
    probability: float
    """Its share among the candidates."""


class GroundingModel(ScoringModel):
    """A model that finds which region of an image a phrase refers to."""

    kind = "grounding"
    lacking = "grounding head; fine-tune it with `vil-finetune train --recipe grounding-...`"
    region_scorer: ScoreHead

    def locate(
        self, photograph: ImageLike, phrase: str, *, boxes: Sequence[Sequence[float]] | None = None
    ) -> Location:
        """Choose the box for `phrase` among the extractor's regions, or `boxes` (x1, y1, x2, y2)."""
        phrases = [checked_text(phrase, "phrase")]
        regions = (
            self.lazy_extractor.regions(photograph)
            if boxes is None
            else self.lazy_extractor.regions_at(photograph, boxes)
        )
        if len(regions.boxes) < 2:
            raise InputError("there is nothing to choose among: give at least two boxes")
        self.report_cut(phrases)
        scores = require_finite(self.infer(*self.packer.pack(phrases, [regions], all_regions=True)))
        probability, best = scores[0].softmax(0).max(0)
        return Location(
            tuple(round(edge, 2) for edge in regions.boxes[int(best)].tolist()), float(probability)
        )

    def build_heads(self) -> dict[str, ScoreHead]:
        return {"region_scorer": ScoreHead(self.config.visual_width, 1)}

    def forward(self, text: TextInput, regions: RegionInput) -> Tensor:
        """Score each candidate, [B, K]. Every region must be a target."""
        encoding, grid = self.backbone(text, regions), regions.layout.output_grid
        rows = self.region_scorer(self.head_dropout(encoding.region_targets))[:, 0]
        rows = F.pad(rows, (len(grid.occupied), 0))  # the [IMG] rows come first
        cells = rows.index_select(0, grid.row_of_cell)
        # The poolers and the last text layer do nothing here, but ZeRO needs a gradient for every parameter.
        scores = cells.view_as(grid.occupied) + 0 * encoding.fused[:, :1]
        return scores.masked_fill(~grid.occupied, ABSENT)[:, 1:]
