"""ERNIE-ViL with a matching head, fine-tuned to rank."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from finetune.model import ScoreHead, ScoringModel
from pretrain.model.embedder import Embedder
from pretrain.model.lazy_extractor import ImageLike
from pretrain.model.metadata import ModelMetadata
from pretrain.model.pairs import match_odds, measure_arguments
from pretrain.model.shared_pairs import SharedPairs
from pretrain.model.vectors import StoredEmbeddings, VectorHead, Vectors


class RetrievalModel(ScoringModel, Embedder):
    """A model that scores how well a caption describes an image."""

    kind = "retrieval"
    lacking = "retrieval head; fine-tune it with `vil-finetune train --recipe retrieval-...`"
    matching_decoder: ScoreHead

    def __init__(self, *arguments: Any, vectors: bool = False, **settings: Any) -> None:
        """Build the model. With `vectors` it also embeds an image alone and a text alone."""
        super().__init__(*arguments, **settings)
        self.vector_head = VectorHead(self.config, self.extractor, self.tokenizer.size) if vectors else None

    def match(
        self, photograph: ImageLike | Sequence[ImageLike], caption: str | Sequence[str]
    ) -> float | list[float]:
        """Score from 0 to 1 how well `caption` fits `photograph`. Lists give a list."""
        odds, many = measure_arguments(self, match_odds, photograph, caption, "caption")
        scores = [float(each.double().sigmoid()) for each in odds]
        return scores if many else scores[0]

    def build_heads(self) -> dict[str, ScoreHead]:
        # Two outputs where one would do, so that it is pretraining's head, and can start from it.
        return {"matching_decoder": ScoreHead(self.config.co_width, 2)}

    def head_settings(self) -> dict[str, Any]:
        return super().head_settings() | ({"vectors": True} if self.vector_head else {})

    def reusable_parts(self, earlier: ModelMetadata) -> set[str]:
        same_encoder = earlier.extractor.is_same(self.extractor)
        return self.parts if same_encoder else self.parts - {"vector_head"}

    def forward(
        self, pairs: SharedPairs, stored: StoredEmbeddings | None = None
    ) -> tuple[Tensor, Vectors | None]:
        """The log-odds of a match, [pairs], and with `stored` the vectors of each sample's true pair."""
        words, visual = self.backbone.encode_apart(pairs.text, pairs.regions)
        fused = pairs.pairing.fuse(self.backbone, words, visual).fused
        odds = self.matching_decoder(self.head_dropout(fused)).diff(dim=1)[:, 0]
        if not (self.vector_head and stored):
            return odds, None
        features = self.vector_head.mean_regions(pairs.regions)
        texts = self.vector_head.mean_words(self.backbone, pairs.text, words)
        # A sample has its own image and text first, and one more pair for each further image or text.
        samples = len(features) + len(texts) - len(odds)
        own = (means[:: len(means) // samples] for means in (features, texts))
        return odds, self.vector_head(*own, stored)
