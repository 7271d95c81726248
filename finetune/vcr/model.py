"""ERNIE-ViL with one head for answers and one for rationales."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.model import ScoreHead, ScoringModel
from pretrain.common.errors import InputError
from pretrain.model.arguments import checked_text, likeliest, listed
from pretrain.model.lazy_extractor import ImageLike
from pretrain.model.packing import Packer, pack_regions, pack_text
from pretrain.model.shared_pairs import SharedPairs
from pretrain.regions.types import Regions

Choice = tuple[Sequence[str], str]
"""The question, or the question and an answer; and the sentence that might follow."""


def as_one_text(choice: Choice) -> str:
    """Join a choice's sentences into a text of as many tokens, with a full stop for each [SEP]."""
    return " . ".join([*choice[0], choice[1]])


def pack_choices(packer: Packer, choices: Sequence[Choice], images: Sequence[Regions]) -> SharedPairs:
    """Pack choices that belong to the images in turn, equally many to each."""
    ids, lengths, segments = packer.tokenizer.encode_pairs(choices, packer.max_tokens)
    text = pack_text(ids, lengths, None, packer.grid_step, segments)
    regions = pack_regions(images, packer.image_token, grid_step=packer.grid_step)
    pairs = np.arange(len(choices))
    return SharedPairs.of(text, regions, pairs, pairs // (len(choices) // len(images)), packer.grid_step)


class VcrModel(ScoringModel):
    """A model that chooses among given answers to a question, or among rationales for an answer."""

    kind = "vcr"
    lacking = "multiple-choice head; fine-tune it with `vil-finetune train --recipe vcr-...`"
    answer_scorer: ScoreHead
    rationale_scorer: ScoreHead

    def __init__(
        self,
        *arguments: Any,
        knows_rationales: bool = True,
        sees_objects: bool | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(*arguments, **settings)
        self.knows_rationales = knows_rationales
        self.sees_objects = sees_objects
        """Whether it was trained with the boxes of the tagged objects. None if that is not known."""

    def choose(
        self, photograph: ImageLike, question: str, choices: Sequence[str], *, answer: str | None = None
    ) -> dict[str, float]:
        """Rank `choices`, best first, with their probabilities. With an `answer`, they are rationales."""
        if len(choices := list(dict.fromkeys(listed(choices, "choice", checked_text)))) < 2:
            raise InputError("give at least two different choices")
        if answer and not self.knows_rationales:
            raise InputError("this model was fine-tuned without rationales; leave out the answer")
        context = [checked_text(question, "question"), *([checked_text(answer, "answer")] if answer else [])]
        texts = [(context, choice) for choice in choices]
        self.report_cut(list(map(as_one_text, texts)))
        scores = self.infer(pack_choices(self.packer, texts, [self.lazy_extractor.regions(photograph)]))
        return likeliest(scores[:, len(context) - 1], choices.__getitem__, len(choices))

    def build_heads(self) -> dict[str, ScoreHead]:
        return {name: ScoreHead(self.config.co_width, 1) for name in ("answer_scorer", "rationale_scorer")}

    def head_settings(self) -> dict[str, Any]:
        return super().head_settings() | {
            "knows_rationales": self.knows_rationales,
            "sees_objects": self.sees_objects,
        }

    def forward(self, pairs: SharedPairs) -> Tensor:
        """Score each pair as an answer and as a rationale, [pairs, 2]."""
        fused = pairs.fused(self.backbone)
        return torch.cat(
            [head(self.head_dropout(fused)) for head in (self.answer_scorer, self.rationale_scorer)], 1
        )
