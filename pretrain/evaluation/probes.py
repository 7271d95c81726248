"""Matching and the cloze test. Both show each caption twice: with its own image, and with another."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.common.accuracy import accuracy, count_ahead, is_ahead
from pretrain.common.rng import Indices, Stream, uniform
from pretrain.common.tensors import nan_unless_finite, require_finite
from pretrain.engine.ranks import Ranks
from pretrain.inference.loop import epoch_with_progress
from pretrain.model import packing
from pretrain.model.packing import Packer, RegionInput, TextInput, places_of, rows_of_samples, starts_of
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.tokenizer import Tokens
from pretrain.objectives.batches import NEGATIVE_ATTEMPTS
from pretrain.objectives.config import NODE_KINDS
from pretrain.objectives.masking import Mask, align_nodes
from pretrain.shards.mixture import Mixture
from pretrain.shards.reader import GraphJson, Shards

WHOLE = len(NODE_KINDS)
"""The kind of a probe without a blank. The others have the kind of their blanked node."""

_TOPS = (1, 5)


class ProbeBatch(NamedTuple):
    """Captions, some with a blank, each with its own image and with another."""

    text: TextInput
    true_regions: RegionInput
    other_regions: RegionInput
    images: Tensor  # [B]
    has_other: Tensor  # [B]; false where no image was found that lacks this caption
    kinds: Tensor  # [B]
    labels: Tensor  # [blanked tokens]
    probes: Tensor  # [blanked tokens], the probe of each
    counts: dict[str, int]


@dataclass
class Probes:
    """The batches of both probes: each caption whole, and with one node of each of its kinds blanked."""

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
        texts = [graph["text"] for graph in graphs]
        tokens = self.packer.tokenizer.encode(texts, self.packer.max_tokens)
        blanks = _choose_blanks(graphs, tokens, positions, self.seed)

        is_probe = np.logical_or.reduceat(blanks, starts_of(tokens.lengths), axis=1)  # [kinds, captions]
        is_probe[WHOLE] = True
        kinds, shown = is_probe.nonzero()
        rows, lengths = rows_of_samples(tokens.lengths, shown), tokens.lengths[shown]
        ids, blanked = tokens.ids[rows], blanks[kinds.repeat(lengths), rows]
        seen = np.where(blanked, self.packer.tokenizer.mask_id, ids)
        return ProbeBatch(
            packing.pack_text(seen, lengths, blanked, self.packer.grid_step),
            self._regions(images, shown),
            self._regions(others, shown),
            images=torch.from_numpy(images[shown]),
            has_other=torch.from_numpy((others != images)[shown]),
            kinds=torch.from_numpy(kinds),
            labels=torch.from_numpy(ids[blanked]),
            probes=torch.from_numpy(places_of(lengths)[0][blanked]),
            counts={"cut_texts": self.packer.tokenizer.count_cut(texts, self.packer.max_tokens)},
        )

    def _other_images(self, positions: Indices, captions: Indices, images: Indices) -> Indices:
        """Draw for each caption an image of its shard set that lacks it, or keep its own if none does."""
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


def _choose_blanks(graphs: Sequence[GraphJson], tokens: Tokens, positions: Indices, seed: int) -> Mask:
    """Draw one node of each kind in each caption, and mark its tokens: [kinds, T]. `WHOLE` marks none."""
    nodes = align_nodes(graphs, tokens)
    visible = np.unique(nodes.cover[0])  # an implied node has no tokens
    draws = uniform(seed, Stream.NODE_CHOICE, positions[nodes.samples[visible]], nodes.places[visible])
    shuffled = visible[draws.argsort()]
    _, firsts = np.unique((nodes.samples * len(NODE_KINDS) + nodes.kinds)[shuffled], return_index=True)
    covering, covered = nodes.cover[:, np.isin(nodes.cover[0], shuffled[firsts])]
    blanks = np.zeros((WHOLE + 1, len(tokens.ids)), bool)
    blanks[nodes.kinds[covering], covered] = True
    return blanks


@torch.no_grad()
def probe(
    model: PretrainingModel, shards: Shards, ranks: Ranks, seed: int, batch_size: int, trained: Container[str]
) -> dict[str, Any]:
    """Compute the metrics of matching and of the cloze test. Those of a head not `trained` are None."""
    source, own, cut_texts = Probes(Mixture(shards, seed), shards, model.packer, seed), [], 0
    for batch, counted in epoch_with_progress(source, max(1, batch_size // (WHOLE + 1)), ranks):
        if counted:
            cut_texts += batch.counts["cut_texts"]
            counts = [_count_ahead(model, batch, is_true=is_true) for is_true in (True, False)]
            own.append(torch.stack([batch.images, batch.kinds, batch.has_other, *counts], 1).cpu().numpy())
    rows = np.concatenate([part for parts in ranks.gather(own) for part in parts])
    images, kinds, has_other, true, other = require_finite(torch.from_numpy(rows)).long().numpy().T

    def cloze(chosen: Mask) -> dict[str, Any]:
        metrics: dict[str, Any] = {"nodes": int(chosen.sum())}
        for suffix, ahead, kept in (("", true, chosen), ("_shuffled", other, chosen & (has_other == 1))):
            for top in _TOPS:
                chance = min(1, top / model.tokenizer.size)  # at most: a node may have several tokens
                metrics |= accuracy(f"top{top}{suffix}", ahead[kept] < top, chance, images[kept])
        return metrics

    # A true pair counts for matching only beside its false one, which keeps the two exactly balanced.
    paired = (kinds == WHOLE) & (has_other == 1) & ("matching" in trained)
    hits = np.concatenate([true[paired], other[paired]]) == 0
    blanked = (kinds != WHOLE) & ("token" in trained)
    return {
        "cut_texts": sum(ranks.gather(cut_texts)),
        **accuracy("matching_accuracy", hits, 0.5, np.tile(images[paired], 2)),
        "matching_pairs": len(hits),
        **{f"cloze_{kind}": cloze(blanked & (kinds == number)) for number, kind in enumerate(NODE_KINDS)},
        "cloze_overall": cloze(blanked),
    }


def _count_ahead(model: PretrainingModel, batch: ProbeBatch, *, is_true: bool) -> Tensor:
    """Count each probe's wrong answers that beat or tie the right one; for a node, at its worst token."""
    predictions = model(batch.text, batch.true_regions if is_true else batch.other_regions)
    tokens, matching = predictions.tokens.float(), predictions.matching.float()
    is_label = batch.labels[:, None] == torch.arange(tokens.shape[1], device=tokens.device)
    of_tokens = count_ahead(tokens, is_label)
    worst = torch.zeros_like(batch.kinds).scatter_reduce(0, batch.probes, of_tokens, "amax")
    is_misjudged = ~is_ahead(matching[:, int(is_true)], matching[:, int(not is_true)])
    return nan_unless_finite(torch.where(batch.kinds == WHOLE, is_misjudged, worst), tokens, matching)
