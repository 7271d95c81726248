"""The losses of any VQA model: cross-entropy or LMH on the answers, and AttReg on top of either."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.vqa.batches import VqaBatch
from finetune.vqa.key_objects import TIE
from finetune.vqa.lmh import lmh_losses
from finetune.vqa.models.base import Output
from finetune.vqa.models.inputs import Packer
from finetune.vqa.spec import AttRegConfig, LmhConfig
from pretrain.engine.task import Forward, Term

IGNORED_KEY_OBJECTS = "ignored_key_objects"


def cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary, summed over the answers; one for each question."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)


def regions_in_share(present: Tensor, percent: float) -> Tensor:
    """How many regions make `percent` of each image's, [B, 1]; never none."""
    return (present.sum(1, keepdim=True) * (percent / 100)).round().long().clamp(min=1)


def ignored_regions(attention: Tensor, present: Tensor, attended_percent: float) -> Tensor:
    """Those outside the top share by attention, [B, K]. Ties with the last one inside are inside."""
    last_attended = attention.sort(descending=True).values.gather(
        1, regions_in_share(present, attended_percent) - 1
    )
    return present & (attention < last_attended - TIE)


@dataclass
class VqaLosses:
    packer: Packer
    lmh: LmhConfig
    attreg: AttRegConfig

    @property
    def weights(self) -> dict[str, float]:
        regularises = self.attreg.enabled and self.attreg.weight
        return {"answer": 1.0, "attreg": self.attreg.weight} if regularises else {"answer": 1.0}

    @property
    def tallies(self) -> list[str]:
        return [IGNORED_KEY_OBJECTS] if self.attreg.enabled else []

    def __call__(self, model: Forward, batch: VqaBatch) -> dict[str, Term | Tensor]:
        output: Output = model(batch.text, batch.regions)
        targets = batch.dense_targets(output.logits)
        correct = targets.gather(1, output.logits.argmax(1, keepdim=True)).sum()
        terms: dict[str, Term | Tensor] = {"answer": Term(self._each(output, targets, batch).sum(), correct)}
        if not self.attreg.enabled:
            return terms

        assert output.attention is not None and batch.key_objects is not None
        present = self.packer.present(batch.regions)
        hidden = batch.key_objects & ignored_regions(
            output.attention.detach(), present, self.attreg.attended_percent
        )
        terms[IGNORED_KEY_OBJECTS] = hidden.sum()
        if self.attreg.weight:
            # All run again: picking questions out would wait for the device, and could leave a rank none.
            curated = model(batch.text, self.packer.zeroed(batch.regions, hidden))
            counted = hidden.any(1)
            losses = self._each(curated, torch.zeros_like(targets), batch)
            terms["attreg"] = Term((losses * counted).sum(), count=counted.sum())
        return terms

    def _each(self, output: Output, targets: Tensor, batch: VqaBatch) -> Tensor:
        if batch.priors is None:
            return cross_entropies(output.logits, targets)
        return lmh_losses(output, targets, batch.priors, self.lmh.entropy_weight)
