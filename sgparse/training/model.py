"""The network in torch, and its loss. `sgparse.model.network` runs the same parameters in NumPy.

Axes:  B sentences   T words   F features   D a layer's width   P related pairs   N facts that may be negated
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgparse.model.encoder import Floats
from sgparse.model.network import CANDIDATE_ODDS, LAYERS, MAX_DISTANCE, MAX_NODE_WORDS
from sgparse.model.vocabulary import FEATURES, UNKNOWN
from sgparse.training.batches import IGNORED, Batch
from sgparse.training.encoder import EncoderModel


@dataclass(frozen=True)
class ModelConfig:
    """The sizes of the parser's network."""

    word_width: int = 64
    affix_width: int = 16
    vector_width: int = 128
    lstm_width: int = 128
    link_rank: int = 96
    predicate_width: int = 128
    dropout: float = 0.15
    # Words that lose their learned embedding, so that the frozen vector can stand in for unseen ones.
    word_dropout: float = 0.2


class LinkScorer(nn.Module):
    """Low-rank biaffine scores for every ordered pair of words."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.source = nn.Linear(width, rank)
        self.target = nn.Linear(width, rank)
        self.bilinear = nn.Linear(rank, rank)
        self.distance = nn.Embedding(2 * MAX_DISTANCE + 1, 1)
        nn.init.constant_(self.distance.weight, -2.0)  # most pairs are not linked

    def forward(self, states_BTD: Tensor) -> Tensor:
        sources_BTD = self.bilinear(self.source(states_BTD).relu())
        targets_BTD = self.target(states_BTD).relu()
        positions_T = torch.arange(states_BTD.shape[1])
        return sources_BTD @ targets_BTD.mT + self.distance(_distances(positions_T, positions_T))[..., 0]


class PredicateScorer(nn.Module):
    """The head that confirms a link between two objects, points at its predicate's words and names it."""

    def __init__(self, width: int, hidden: int, templates: int) -> None:
        super().__init__()
        self.subject = nn.Linear(width, hidden)
        self.object = nn.Linear(width, hidden)
        self.word = nn.Linear(width, hidden)
        self.from_subject = _embedding(2 * MAX_DISTANCE + 1, hidden)
        self.from_object = _embedding(2 * MAX_DISTANCE + 1, hidden)
        self.verdict = nn.Linear(hidden, 1)
        self.templates = nn.Linear(hidden, templates)
        self.pointers = nn.Linear(hidden, 4)  # the verb, the marker's two ends, and a negation

    def forward(self, states_BTD: Tensor, pairs_P3: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sentences_P, subjects_P, objects_P = pairs_P3.T
        positions_T = torch.arange(states_BTD.shape[1])
        pairs_PD = self.subject(states_BTD[sentences_P, subjects_P])
        pairs_PD = pairs_PD + self.object(states_BTD[sentences_P, objects_P])
        hidden_PTD = F.relu(
            pairs_PD[:, None]
            + self.word(states_BTD).index_select(0, sentences_P)
            + self.from_subject(_distances(subjects_P, positions_T))
            + self.from_object(_distances(objects_P, positions_T))
        )
        pooled_PD = hidden_PTD.max(dim=1).values
        return self.verdict(pooled_PD)[:, 0], self.templates(pooled_PD), self.pointers(hidden_PTD)


class ParserModel(nn.Module):
    """A BiLSTM under the node taggers and link scorers, with an optional encoder."""

    def __init__(self, config: ModelConfig, known: Mapping[str, Sequence[str]], templates: int) -> None:
        super().__init__()
        self.config = config
        widths = {name: config.word_width if name == "word" else config.affix_width for name in FEATURES}
        self.embeddings = nn.ModuleDict({n: _embedding(len(known[n]) + 1, w) for n, w in widths.items()})
        self.lstm = nn.LSTM(
            sum(widths.values()) + config.vector_width,
            config.lstm_width,
            num_layers=LAYERS,
            batch_first=True,
            dropout=config.dropout,
            bidirectional=True,
        )
        self.encoder: EncoderModel | None = None
        width = 2 * config.lstm_width
        self.object_tags = nn.Linear(width, MAX_NODE_WORDS + 1)
        self.attribute_tags = nn.Linear(width, MAX_NODE_WORDS + 1)
        self.attribute_links = LinkScorer(width, config.link_rank)
        self.relationship_links = LinkScorer(width, config.link_rank)
        self.predicates = PredicateScorer(width, config.predicate_width, templates)

    @property
    def encoded_widths(self) -> list[int]:
        """What an encoder adds to: the LSTM's inputs, and its outputs."""
        return [self.lstm.input_size, 2 * self.lstm.hidden_size]

    def read(self, batch: Batch) -> Tensor:
        ids = dict(zip(FEATURES, batch.ids_BTF.unbind(-1), strict=True))
        if self.training:
            dropped_BT = torch.rand(ids["word"].shape) < self.config.word_dropout
            ids["word"] = ids["word"].masked_fill(dropped_BT, UNKNOWN)
        learned = [self.embeddings[name](ids[name]) for name in FEATURES]
        inputs_BTD = torch.cat([*learned, batch.vectors_BTD], dim=-1)
        if self.encoder is None:
            return self._drop(self.lstm(self._drop(inputs_BTD))[0])
        before_BTD, after_BTD = self.encoder(batch.pieces, len(inputs_BTD)).split(self.encoded_widths, dim=-1)
        return self._drop((self.lstm(self._drop(inputs_BTD + before_BTD))[0] + after_BTD).clamp(-1, 1))

    def forward(self, batch: Batch, bfloat16: bool = False) -> Tensor:
        """The loss, summed over the batch."""
        with torch.autocast("cpu", enabled=bfloat16):
            states_BTD = self.read(batch).float()
        links_BTT = self.relationship_links(states_BTD)

        # The verdict learns to reject the unrelated objects that the link scorer would pass on to it.
        objects_BT = batch.object_tags_BT > 0
        unrelated_BTT = objects_BT[:, :, None] & objects_BT[:, None] & (batch.relationship_links_BTT == 0)
        pairs_P3 = torch.cat([batch.pairs_P3, (unrelated_BTT & (links_BTT > CANDIDATE_ODDS)).nonzero()])
        verdicts_P, templates, pointers = self.predicates(states_BTD, pairs_P3)
        negations_NT = self.predicates(states_BTD, batch.facts_N3)[2][..., 3]
        negations_NT = negations_NT.masked_fill(~batch.may_negate_BT[batch.facts_N3[:, 0]], -torch.inf)
        related = len(batch.pairs_P3)
        sure_BT = batch.object_tags_BT != IGNORED
        sure_BTT = sure_BT[:, :, None] & sure_BT[:, None]

        return (
            _choice(self.object_tags(states_BTD).mT, batch.object_tags_BT)
            + _choice(self.attribute_tags(states_BTD).mT, batch.attribute_tags_BT)
            + _yes_or_no(self.attribute_links(states_BTD)[sure_BTT], batch.attribute_links_BTT[sure_BTT])
            + _yes_or_no(links_BTT[sure_BTT], batch.relationship_links_BTT[sure_BTT])
            + _yes_or_no(verdicts_P, (torch.arange(len(pairs_P3)) < related).float())
            + _choice(templates[:related], batch.templates_P)
            + _choice(F.pad(pointers[:related, :, :3], (0, 0, 0, 1)), batch.pointers_P3)  # nowhere scores 0
            + _choice(F.pad(negations_NT, (0, 1)), batch.negations_N)
        )

    def _drop(self, values: Tensor) -> Tensor:
        return F.dropout(values, self.config.dropout, self.training)

    def arrays(self) -> dict[str, Floats]:
        return {name: value.numpy().copy() for name, value in self.state_dict().items()}


def _choice(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def _yes_or_no(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")


def _embedding(count: int, width: int) -> nn.Embedding:
    embedding = nn.Embedding(count, width)
    nn.init.normal_(embedding.weight, std=0.2)
    return embedding


def _distances(origins: Tensor, positions: Tensor) -> Tensor:
    return (positions - origins[:, None]).clamp(-MAX_DISTANCE, MAX_DISTANCE) + MAX_DISTANCE
