"""Matching and the cloze test. Both show each caption twice: with its own image, and with another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.common.rng import Stream, uniform
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.engine.data.loader import load_epoch
from pretrain.engine.ranks import Ranks
from pretrain.model import packing
from pretrain.model.packing import Indices, Packer, RegionInput, TextInput, places_of, starts_of
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.tokenizer import Tokens
from pretrain.objectives.batches import NEGATIVE_ATTEMPTS
from pretrain.objectives.config import NODE_KINDS
from pretrain.objectives.masking import align_nodes
from pretrain.shards.mixture import Mixture
from pretrain.shards.reader import GraphJson, Shards

WHOLE = len(NODE_KINDS)
"""The kind of a probe without a blank. The others have the kind of their blanked node."""

_TOPS = (1, 5)


class ProbeBatch(NamedTuple):
    text: TextInput
    true_regions: RegionInput
    other_regions: RegionInput
    has_other: Tensor  # [B]; false where no image was found that lacks this caption
    kinds: Tensor  # [B]
    labels: Tensor  # [blanked tokens]
    probes: Tensor  # [blanked tokens], the probe of each
    counts: dict[str, int]


class _Blanks(NamedTuple):
    captions: Indices  # [blanks]
    kinds: Indices  # [blanks]
    cover: Indices  # [2, pairs]: a blank, and the place in its caption of a token that it hides


@dataclass
class Probes:
    """Each caption whole, and once more for each kind of node that it has, with one such node blanked."""

    mixture: Mixture
    shards: Shards
    packer: Packer
    seed: int

    def __len__(self) -> int:
        return len(self.mixture)

    def __getitem__(self, positions: Indices) -> ProbeBatch:
        captions = self.mixture.captions_at(positions)
        images = np.array(self.shards.images_of(captions))
        others = self._other_images(positions, captions, images)
        graphs = self.shards.graphs_of(captions)
        tokens = self.packer.tokenizer.encode([graph["text"] for graph in graphs], self.packer.max_tokens)
        blanks = _choose_blanks(graphs, tokens, positions, self.seed)

        shown = np.concatenate([blanks.captions, np.arange(len(captions))])
        lengths = tokens.lengths[shown]
        probes, places = places_of(lengths)
        ids = tokens.ids[starts_of(tokens.lengths)[shown[probes]] + places]
        blanked = np.zeros(len(ids), bool)
        blanked[starts_of(lengths)[blanks.cover[0]] + blanks.cover[1]] = True
        seen = np.where(blanked, self.packer.tokenizer.mask_id, ids)
        return ProbeBatch(
            packing.pack_text(seen, lengths, blanked, self.packer.grid_step),
            self._regions(images, shown),
            self._regions(others, shown),
            has_other=torch.from_numpy((others != images)[shown]),
            kinds=torch.from_numpy(np.concatenate([blanks.kinds, np.full(len(captions), WHOLE)])),
            labels=torch.from_numpy(ids[blanked]),
            probes=torch.from_numpy(probes[blanked]),
            counts={},
        )

    def _other_images(self, positions: Indices, captions: Indices, images: Indices) -> Indices:
        """From the caption's own shard set, and with no caption that reads like it; or else its own."""
        others = images.copy()
        for attempt in range(NEGATIVE_ATTEMPTS):
            pending = np.flatnonzero(others == images)
            if not len(pending):
                break
            drawn = self.mixture.random_captions_near(positions[pending], attempt)
            candidates = np.array(self.shards.images_of(drawn))
            unlike = ~np.array(self.shards.have_text_of(candidates, captions[pending]))
            others[pending[unlike]] = candidates[unlike]
        return others

    def _regions(self, images: Indices, shown: Indices) -> RegionInput:
        found, packer = self.shards.regions_of(images), self.packer
        return packing.pack_regions([found[n] for n in shown], packer.image_token, grid_step=packer.grid_step)


def _choose_blanks(graphs: Sequence[GraphJson], tokens: Tokens, positions: Indices, seed: int) -> _Blanks:
    nodes = align_nodes(graphs, tokens)
    covering, covered = nodes.cover
    visible = np.unique(covering)  # an implied node has no tokens
    draws = uniform(seed, Stream.NODE_CHOICE, positions[nodes.samples[visible]], nodes.places[visible])
    shuffled = visible[draws.argsort()]
    _, firsts = np.unique((nodes.samples * len(NODE_KINDS) + nodes.kinds)[shuffled], return_index=True)
    chosen = np.sort(shuffled[firsts])
    kept = np.isin(covering, chosen)
    cover = np.stack([np.searchsorted(chosen, covering[kept]), places_of(tokens.lengths)[1][covered[kept]]])
    return _Blanks(nodes.samples[chosen], nodes.kinds[chosen], cover)


@torch.no_grad()
def probe(
    model: PretrainingModel, shards: Shards, ranks: Ranks, *, seed: int, batch_size: int
) -> dict[str, Any]:
    source = Probes(Mixture(shards, seed), shards, model.packer, seed)
    # For the true image and the other, and for each kind: the probes, and the hits at each of the tops.
    totals = torch.zeros(2, WHOLE + 1, 1 + len(_TOPS), dtype=torch.float64, device=ranks.device)
    for batch, counted in load_epoch(source, max(1, batch_size // (WHOLE + 1)), ranks, workers=None):
        if counted:
            totals[0].index_add_(0, batch.kinds, _outcomes(model, batch, is_true=True))
            totals[1].index_add_(0, batch.kinds, _outcomes(model, batch, is_true=False))
    totals = require_finite(ranks.sum(totals).cpu()).long()

    pairs, right, _ = totals[:, WHOLE].sum(0).tolist()
    return {
        "matching_accuracy": right / pairs if pairs else None,
        "matching_pairs": pairs,
        **{f"cloze_{kind}": _cloze_figures(totals[:, number]) for number, kind in enumerate(NODE_KINDS)},
        "cloze_overall": _cloze_figures(totals[:, :WHOLE].sum(1)),
    }


def _outcomes(model: PretrainingModel, batch: ProbeBatch, *, is_true: bool) -> Tensor:
    """[B, 1 + tops]: whether each probe counts, and whether it is a hit at each of the tops."""
    predictions = model(batch.text, batch.true_regions if is_true else batch.other_regions)
    # A tie counts against the true token, and a node is as wrong as its worst token.
    rivals = (predictions.tokens >= predictions.tokens.gather(1, batch.labels[:, None])).sum(1) - 1
    worst = torch.zeros_like(batch.kinds).scatter_reduce(0, batch.probes, rivals, "amax")
    is_whole = batch.kinds == WHOLE
    is_judged_right = predictions.matching.argmax(1) == int(is_true)
    hits = [torch.where(is_whole, is_judged_right, worst < top) for top in _TOPS]
    # A true pair counts for matching only beside its false one, which keeps the two exactly balanced.
    counts = batch.has_other | (~is_whole & is_true)
    outcomes = torch.stack([counts, *hits], 1) & counts[:, None]
    return nan_unless_finite(outcomes, predictions.tokens, predictions.matching)


def _cloze_figures(totals: Tensor) -> dict[str, float | None]:
    figures: dict[str, float | None] = {"nodes": int(totals[0, 0])}
    for suffix, (count, *hits) in zip(("", "_shuffled"), totals.tolist(), strict=True):
        for top, hit in zip(_TOPS, hits, strict=True):
            figures[f"top{top}{suffix}"] = hit / count if count else None
    return figures
