"""ERNIE-ViL with a matching head, fine-tuned to rank."""

from collections.abc import Sequence

from torch import Tensor

from finetune.scoring import ScoreHead, ScoringModel
from pretrain.model.lazy_extractor import Photograph
from pretrain.model.metadata import ModelMetadata
from pretrain.model.packing import PackedIndex
from pretrain.model.pairs import match_odds, measure_arguments
from pretrain.model.shared_pairs import SharedPairs


class RetrievalModel(ScoringModel):
    """A model that scores how well a caption describes a photograph."""

    kind = "retrieval"
    lacking = "retrieval head; fine-tune it with `vil-finetune train --recipe retrieval-...`"
    matching_decoder: ScoreHead
    vector_head = None

    def match(
        self, photograph: Photograph | Sequence[Photograph], caption: str | Sequence[str]
    ) -> float | list[float]:
        """From 0 to 1, higher where `caption` fits `photograph` better. Lists give a list."""
        odds, many = measure_arguments(self, match_odds, photograph, caption, "caption")
        scores = [float(each.double().sigmoid()) for each in odds]
        return scores if many else scores[0]

    def build_heads(self) -> dict[str, ScoreHead]:
        # Two outputs where one would do, so that it is pretraining's head, and can start from it.
        return {"matching_decoder": ScoreHead(self.config.co_width, 2)}

    def reusable_parts(self, earlier: ModelMetadata) -> set[str]:
        return self.parts

    def forward(self, pairs: SharedPairs) -> Tensor:
        """The log-odds of a match, [pairs]."""
        return self._odds(pairs.fused(self.backbone))

    def matching_odds(
        self, words: Tensor, visual: Tensor, text_layout: PackedIndex, visual_layout: PackedIndex
    ) -> Tensor:
        """The same, from both streams as they enter the first co-attention block."""
        return self._odds(self.backbone.fuse(words, visual, text_layout, visual_layout).fused)

    def _odds(self, fused: Tensor) -> Tensor:
        return self.matching_decoder(self.head_dropout(fused)).diff(dim=1)[:, 0]
