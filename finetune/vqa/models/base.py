"""The base of every VQA model: an encoder of its own, and the answer head that all share."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.vqa.models import architectures, model_class
from finetune.vqa.models.inputs import Packer
from pretrain.common.errors import InputError
from pretrain.model.arguments import checked_text, likeliest
from pretrain.model.lazy_extractor import ImageLike, ImagesLike
from pretrain.model.metadata import ModelMetadata
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.pairs import measure_arguments
from pretrain.model.primitives import QuickDropout
from pretrain.model.stored import StoredModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo, Regions

Answers = dict[str, float]
TIED = -1
"""What `best_answers` gives where no answer is ahead of all others."""


class Encoded(NamedTuple):
    """The encoding of B questions with their images, as a VQA model's `encode` returns it."""

    fused: Tensor  # [B, fused width], where question and image first meet as one vector
    hidden: Tensor  # [B, hidden width], what the answers are read from
    attention: Tensor | None = None  # [B, K]; 0 past an image's last region


class Mixing(NamedTuple):
    """The weight and the smoothing that LMH gives the bias."""

    gate: Tensor  # [B, 1]
    smoothing: Tensor  # [1]


class Output(NamedTuple):
    """The answer logits of a VQA model, with its attention over the regions and LMH's mixing."""

    logits: Tensor  # [B, A]
    attention: Tensor | None
    mixing: Mixing | None


class LearnedMixin(nn.Module):
    """LMH's learned parts: how far to trust the bias for each question, and how much to smooth it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 1)
        self.smoothing = nn.Parameter(torch.full((1,), -1.0))

    def forward(self, fused: Tensor) -> Mixing:
        return Mixing(F.softplus(self.gate(fused).float()), self.smoothing.float().sigmoid())


def best_answers(logits: Tensor) -> Tensor:
    """The number of the best answer for `logits` [..., A], or `TIED`."""
    highest, best = logits.max(-1, keepdim=True)
    return torch.where((logits == highest).sum(-1) == 1, best[..., 0], TIED)


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """The binary cross-entropy of each question, summed over the answers."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


class VqaModel(StoredModel):
    """A model that answers questions about images.

    A subclass names its `config_type`, and writes `build` and `encode`.
    """

    kind = "vqa"
    lacking = "trained answer head; fine-tune it with `vil-finetune train --init`"
    exposes_attention: ClassVar[bool] = True

    def __init__(
        self,
        config: Any,
        tokenizer: Tokenizer,
        extractor: ExtractorInfo,
        answers: list[str],
        head_dropout: float = 0.0,
        mixin: bool = False,
    ) -> None:
        super().__init__(config, tokenizer, extractor)
        self.answers = answers
        fused_width, hidden_width = self.build()
        self.answer_dropout = QuickDropout(head_dropout)
        self.answer_decoder = self.new_decoder(hidden_width, len(answers))
        # Start at one right answer in all. From even odds, the first steps only push every logit down.
        nn.init.constant_(self.answer_decoder.bias, -math.log(len(answers)))
        self.mixin = LearnedMixin(fused_width) if mixin else None

    @overload
    def answer(self, photograph: ImageLike, question: str, *, top: int = 5) -> Answers: ...  # type: ignore[overload-overlap]
    @overload
    def answer(self, photograph: ImagesLike, question: Iterable[str], *, top: int = 5) -> list[Answers]: ...
    def answer(self, photograph: ImagesLike, question: Iterable[str], *, top: int = 5) -> Any:
        """Return the likeliest answers, best first, with their probabilities.

        `photograph` is a path, a PIL image or kept `Regions`. A list for either gives a list.
        """
        self.check_has_choice()
        logits, are_many = measure_arguments(
            self, lambda model, *inputs: model(*inputs).logits, photograph, question, "question"
        )
        answers = [likeliest(each, self.answers.__getitem__, top) for each in logits]
        return answers if are_many else answers[0]

    def attention_over(self, regions: Regions, question: str) -> list[float]:
        """The model's attention to each of an image's regions."""
        output = self.infer(*self.packer.pack([checked_text(question, "question")], [regions]))
        return output.attention[0, : len(regions.boxes)].tolist()

    def check_has_choice(self) -> None:
        if len(self.answers) < 2:
            raise InputError(
                f"this model has only the answer {self.answers[0]!r}, and nothing to choose among"
            )

    def build(self) -> tuple[int, int]:
        """Create the encoder's layers. Returns the widths of `Encoded.fused` and `Encoded.hidden`."""
        raise NotImplementedError

    def new_decoder(self, width: int, answers: int) -> nn.Linear:
        return nn.Linear(width, answers)

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        raise NotImplementedError

    @property
    def packer(self) -> Packer:
        return Packer(self.tokenizer, self.config.max_tokens, image_token=None)

    def forward(self, text: TextInput, regions: RegionInput) -> Output:
        fused, hidden, attention = self.encode(text, regions)
        logits = self.answer_decoder(self.answer_dropout(hidden))
        return Output(logits.float(), attention, self.mixin(fused) if self.mixin else None)

    @property
    def architecture(self) -> str:
        mine = type(self)
        for name, place in architectures().items():
            if place.endswith(f":{mine.__name__}") and model_class(name) is mine:
                return name
        raise InputError(
            f"{mine.__name__} has no name to be stored by: give it a scenevil.vqa_models entry point"
        )

    @classmethod
    def class_of(cls, folder: Path, architecture: str) -> type["VqaModel"]:
        return model_class(architecture, folder)

    def reusable_parts(self, earlier: ModelMetadata) -> set[str]:
        if earlier.kind != self.kind:
            return {"backbone"}
        return self.parts if earlier.head.get("answers") == self.answers else self.parts - {"answer_decoder"}

    def head_settings(self) -> dict[str, Any]:
        return {"answers": self.answers, "head_dropout": self.answer_dropout.p, "mixin": bool(self.mixin)}
