"""The backbone with its pretraining heads: first its forward pass, then the methods of docs/python.md."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, overload

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from pydantic import TypeAdapter
from torch import Tensor, nn

from pretrain.common import plugins
from pretrain.common.errors import InputError
from pretrain.common.files import validating
from pretrain.model import pairs
from pretrain.model.arguments import WrongType, checked_text, likeliest
from pretrain.model.backbone import ErnieVil, initialise
from pretrain.model.config import ModelConfig
from pretrain.model.embedder import Embedder
from pretrain.model.lazy_extractor import ImageLike, ImagesLike
from pretrain.model.metadata import ModelMetadata
from pretrain.model.packing import RegionInput, TextInput, pack_regions, pack_text
from pretrain.model.pairs import Batch, Outputs, Pair, measure_arguments, odds_of, padded
from pretrain.model.primitives import AlignedLinear, QuickDropout, aligned_linear
from pretrain.model.shared_pairs import Pairing
from pretrain.model.stored import StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.model.vectors import StoredEmbeddings, VectorHead, Vectors
from pretrain.regions.types import ExtractorInfo

BLANK = "[MASK]"
_OBJECTIVE = "{}_objective"
NO_HEADS = (
    "has no pretraining heads, as its weights came without them, so it cannot judge or fill in a caption;"
    " use it with `embed`, or train it with --init"
)


class Predictions(NamedTuple):
    """What the pretraining heads give for a batch."""

    tokens: Tensor  # [token targets, vocabulary]
    regions: Tensor  # [region targets, classes], or [region targets, F] where the shards have no classes
    matching: Tensor  # [B, 2]; column 1 is "the caption describes the image"
    extra: Any = None  # the loss of each plug-in objective that was given targets, by name
    vectors: Vectors | None = None  # with the contrastive objective


def _transform(width: int, config: ModelConfig) -> nn.Sequential:
    """BERT's hidden layer before a prediction."""
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, config.norm_epsilon))


class PretrainingModel(StoredModel, Embedder):
    """The two-stream Transformer with heads that predict tokens, regions and whether a caption matches.

    Without `heads`, as ERNIE-ViL's weights were released, it is only the backbone.
    With `vectors` it also embeds an image alone and a text alone, as the contrastive objective needs.
    `objectives` has the settings of each plug-in objective, whose head is then a part too.
    """

    kind = "pretraining"
    lacking = "pretraining heads"
    config_type = ModelConfig
    padded_heads = False
    """Whether the token head is padded for tensor cores. The engine turns it on, as in `AlignedLinear`."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        extractor: ExtractorInfo,
        heads: bool = True,
        objectives: Mapping[str, dict[str, Any]] | None = None,
        vectors: bool = False,
    ) -> None:
        super().__init__(config, tokenizer, extractor)
        self.backbone = ErnieVil(config, tokenizer.size, extractor.feature_width)
        self.has_heads, self.objectives = heads, dict(objectives or {})
        self.vector_head: VectorHead | None = None
        if not heads:
            return
        self.token_transform = _transform(config.text_width, config)
        self.token_bias = nn.Parameter(torch.zeros(tokenizer.size))
        self.region_transform = _transform(config.visual_width, config)
        region_outputs = extractor.class_count or extractor.feature_width
        self.region_decoder = AlignedLinear(config.visual_width, region_outputs)
        self.matching_dropout = QuickDropout(config.dropout)
        self.matching_decoder = nn.Linear(config.co_width, 2)
        initialise(
            config, self.token_transform, self.region_transform, self.region_decoder, self.matching_decoder
        )
        if vectors:
            self.vector_head = VectorHead(config, extractor, tokenizer.size)
        for name, values in self.objectives.items():
            objective = plugins.load("objective", name, plugins.with_plugins("objectives", {}))
            with validating(f"the settings of the objective {name!r}"):
                settings = TypeAdapter(objective.settings_type).validate_python(values)
            self.add_module(_OBJECTIVE.format(name), objective(settings, config, extractor))

    def forward(
        self,
        text: TextInput,
        regions: RegionInput,
        extra_targets: Mapping[str, Any] | None = None,
        pairing: Pairing | None = None,
        stored: StoredEmbeddings | None = None,
    ) -> Predictions:
        """Predict the masked tokens and regions of each pair, and whether it matches.

        Without `pairing`, text i goes with image i. With `stored`, the vectors are computed too: of the
        images, and of the last texts, which are their captions without masks.
        """
        words, visual = self.backbone.encode_apart(text, regions)
        if pairing:
            encoding = pairing.fuse(self.backbone, words, visual)
        else:
            encoding = self.backbone.fuse(words, visual, text.layout, regions.layout)
        vectors = None
        if self.vector_head and stored:
            features = self.vector_head.mean_regions(regions)
            unmasked = self.vector_head.mean_words(self.backbone, text, words)[-len(features) :]
            vectors = self.vector_head(features, unmasked, stored)
        # Every head runs even on zero rows: ZeRO needs all ranks to touch the same parameters in order.
        return Predictions(
            tokens=self._token_logits(self.token_transform(encoding.token_targets)),
            regions=self.region_decoder(self.region_transform(encoding.region_targets)),
            matching=self.matching_decoder(self.matching_dropout(encoding.fused)),
            extra={name: self.objective(name)(encoding, own) for name, own in (extra_targets or {}).items()},
            vectors=vectors,
        )

    def _token_logits(self, tokens: Tensor) -> Tensor:
        """Score the vocabulary with the word embeddings, to which this head is tied."""
        words = self.backbone.text_embedding.words.weight
        linear = aligned_linear if self.padded_heads else F.linear
        if torch.is_grad_enabled():
            return linear(tokens, words, self.token_bias)
        with torch.autocast(tokens.device.type, enabled=False):  # bf16's few values would tie in a ranking
            return linear(tokens.to(words.dtype), words, self.token_bias)

    def objective(self, name: str) -> Any:
        """The head of a plug-in objective."""
        return self.get_submodule(_OBJECTIVE.format(name))

    def head_settings(self) -> dict[str, Any]:
        if not self.has_heads:
            return {"heads": False}
        settings = {"objectives": self.objectives, "vectors": bool(self.vector_head)}
        return {name: value for name, value in settings.items() if value}

    def reusable_parts(self, earlier: ModelMetadata) -> set[str]:
        same_heads = earlier.kind == self.kind and earlier.extractor.class_count == self.extractor.class_count
        theirs = earlier.head.get("objectives", {})
        changed = {
            _OBJECTIVE.format(name) for name, own in self.objectives.items() if theirs.get(name) != own
        }
        if not earlier.extractor.is_same(self.extractor):  # a correction fits only its own encoder
            changed.add("vector_head")
        return (self.parts if same_heads else {"backbone", "vector_head"}) - changed

    def require_heads(self) -> None:
        if not self.has_heads:
            raise InputError(f"{self.lazy_extractor.owner}: {NO_HEADS}")

    @overload
    def match(self, photograph: ImageLike, caption: str) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def match(self, photograph: ImagesLike, caption: Iterable[str]) -> list[float]: ...
    def match(self, photograph: ImagesLike, caption: Iterable[str]) -> float | list[float]:
        """The probability that `caption` describes `photograph`: a path, a PIL image, or kept `Regions`.

        Either may be a list, and then so is the result.
        """
        self.require_heads()
        self.require_trained("matching_decoder")
        results, as_list = measure_arguments(self, pairs.match_probabilities, photograph, caption, "caption")
        return list(map(float, results)) if as_list else float(results[0])

    def embed(self, photograph: ImagesLike, caption: Iterable[str]) -> NDArray[np.float32]:
        """The fused vector of a pair, [co_width]. Where either argument is a list, [pairs, co_width]."""
        self.require_trained("backbone.text_pooler")
        results, as_list = measure_arguments(self, pairs.fused_vectors, photograph, caption, "caption")
        vectors = np.array([result.numpy() for result in results], np.float32)
        return vectors.reshape(-1, self.config.co_width) if as_list else vectors[0]

    @property
    def collate(self) -> Callable[[Sequence[Pair]], Batch]:
        """The `collate_fn` of a DataLoader. It holds no weights, so it is cheap to send to workers."""
        return partial(pairs.collate, self.packer)

    def encode(self, batch: Batch) -> Outputs:
        """Run a batch that is on the model's device: with gradients, and with dropout in training mode."""
        if not isinstance(batch, Batch):
            raise WrongType("batch", "a Batch, as `collate` makes", batch)
        if self.training:  # a user's own loop, on images that the record does not learn of
            self.training_images = replace(self.training_images, is_complete=False)
        text, regions = batch.packed_text, batch.packed_regions
        encoding = self.backbone(text, regions)
        return Outputs(
            encoding.fused,
            odds_of(self.matching_decoder, self.matching_dropout(encoding.fused)) if self.has_heads else None,
            *padded(encoding.token_targets, text.layout.output_grid),
            *padded(encoding.region_targets, regions.layout.output_grid),
        )

    def fill(self, photograph: ImageLike, caption: str, *, top: int = 5) -> dict[str, float]:
        """The likeliest tokens for the one `[MASK]` in `caption`, best first, with their probabilities."""
        self.require_heads()
        self.require_trained("token_transform.0")
        before, *after = checked_text(caption, "caption").split(BLANK)
        if len(after) != 1:
            raise InputError(f"the caption must hold {BLANK} once, not {len(after)} times")
        limit = self.config.max_tokens
        left, right = (self.tokenizer.encode([part], limit).ids for part in (before.rstrip(), *after))
        if len(left) == limit:
            raise InputError(f"{BLANK} lies past the {limit} tokens that this model reads")
        words = np.concatenate([left[:-1], [self.tokenizer.mask_id], right[1:-1]])
        ids = np.append(words[: limit - 1], right[-1])
        self.report_cut([caption.replace(BLANK, " a ")])
        text = pack_text(ids, np.array([len(ids)]), ids == self.tokenizer.mask_id)
        regions = pack_regions([self.lazy_extractor.regions(photograph)], self.config.image_token)
        return likeliest(self.infer(text, regions).tokens[0], self.tokenizer.spelling, top)
