"""From FACTUAL, labelled sentences and plain captions to weights.

1. The model learns FACTUAL.
2. A copy, the teacher, also gets each word's context and learns the labelled sentences.
3. The teacher labels the plain captions, and the model goes on to learn all three.
"""

import copy
import logging
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn

from sgparse.decoding import decode
from sgparse.network import Network
from sgparse.parser import Parser
from sgparse.structure import Structure
from sgparse.training.alignment import align
from sgparse.training.batches import collate, group_by_length
from sgparse.training.context import Context
from sgparse.training.example import Example
from sgparse.training.factual import Row, facts_of, score
from sgparse.training.model import ModelConfig, ParserModel
from sgparse.training.tables import count_features, count_lexicon, count_nouns
from sgparse.training.vectors import PieceVectors
from sgparse.vocabulary import Vocabulary
from sgparse.weights import Weights

logger = logging.getLogger(__name__)

ReadContext = Callable[[Sequence[list[str]]], list[Context]]

_SENTENCES_AT_ONCE = 2_000


@dataclass(frozen=True)
class TrainConfig:
    seed: int = 0
    first_epochs: int = 3
    teacher_epochs: int = 8
    epochs: int = 16
    # Drawn afresh for each epoch: a share of FACTUAL for the teacher, and of its labels for the model.
    phrase_share: float = 0.4
    taught_share: float = 0.45
    batch_words: int = 512
    learning_rate: float = 4e-3
    warmup_share: float = 0.03
    weight_decay: float = 0.05
    held_out_share: float = 0.04
    model: ModelConfig = field(default_factory=ModelConfig)


def hold_out(rows: Sequence[Row], config: TrainConfig) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those on which to report progress and choose settings."""
    shuffled = random.Random(config.seed).sample(rows, len(rows))
    count = max(1, round(config.held_out_share * len(rows)))
    return shuffled[count:], shuffled[:count]


class Trainer:
    def __init__(
        self,
        rows: Sequence[Row],
        labelled: list[Example],
        sentences: Sequence[list[str]],
        piece_vectors: PieceVectors,
        config: TrainConfig,
    ) -> None:
        self._config = config
        self._rng = random.Random(config.seed)
        torch.manual_seed(config.seed)
        rows, self._held_out = hold_out(rows, config)
        self._phrases = [example for row in rows if (example := align(row))]
        if not self._phrases:
            raise ValueError("there is no caption to train on whose words match its graph")
        self._labelled = labelled
        done = {tuple(example.words) for example in labelled}
        self._plain = [list(words) for words in dict.fromkeys(map(tuple, sentences)) if words not in done]
        logger.info(
            "%d of FACTUAL's %d captions aligned, %d more held out; %d labelled sentences, %d plain",
            *(len(self._phrases), len(rows), len(self._held_out), len(labelled), len(self._plain)),
        )
        examples = self._phrases + labelled
        known = count_features([*(example.words for example in examples), *self._plain])
        self._vocabulary = Vocabulary(known, *piece_vectors)
        self._lexicon = count_lexicon(examples)
        self._nouns = count_nouns(self._phrases)

    def train(self, read_context: ReadContext) -> Weights:
        config = self._config
        model = ParserModel(config.model, self._vocabulary.known, len(self._lexicon.templates))
        self._fit("FACTUAL", model, config.first_epochs, lambda: self._phrases)
        taught = list(self._label(self._teacher(model, read_context), read_context))

        def mixture() -> list[Example]:
            return self._phrases + 2 * self._labelled + self._sample(taught, config.taught_share)

        self._fit("everything", model, config.epochs, mixture)
        return self._weights(model)

    def _teacher(self, model: ParserModel, read_context: ReadContext) -> ParserModel:
        def informed(examples: list[Example]) -> list[Example]:
            contexts = (c for chunk in _chunks([e.words for e in examples]) for c in read_context(chunk))
            return [replace(e, context=c.features) for e, c in zip(examples, contexts, strict=True)]

        config = self._config
        phrases, labelled = informed(self._phrases), informed(self._labelled)
        teacher = copy.deepcopy(model)
        teacher.adapter = nn.Linear(len(read_context([["a"]])[0].features.T), model.lstm.input_size)
        nn.init.zeros_(teacher.adapter.weight)
        self._fit(
            "teacher",
            teacher,
            config.teacher_epochs,
            lambda: 2 * labelled + self._sample(phrases, config.phrase_share),
        )
        return teacher

    def _label(self, teacher: ParserModel, read_context: ReadContext) -> Iterator[Example]:
        network = Network(teacher.arrays())
        for sentences in _chunks(self._plain):
            contexts = read_context(sentences)
            ids, vectors = self._vocabulary.encode([word for words in sentences for word in words])
            features = np.concatenate([context.features for context in contexts], dtype=np.float32)
            inputs = network.embed(ids, vectors) + network.linear("adapter", features)
            scores = network.read(inputs, np.arange(len(inputs)), list(map(len, sentences)))
            structures = decode(sentences, scores, self._lexicon)
            for words, structure, context in zip(sentences, structures, contexts, strict=True):
                yield Example(words, _with_nouns(structure, context.noun_heads))

    def _fit(self, stage: str, model: ParserModel, epochs: int, draw: Callable[[], list[Example]]) -> None:
        config = self._config
        optimizer = torch.optim.AdamW(
            model.parameters(), betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
        )
        for epoch in range(epochs):
            groups = group_by_length(draw(), config.batch_words, self._rng)
            total_loss = 0.0
            for step, group in enumerate(groups):
                progress = (epoch + (step + 0.5) / len(groups)) / epochs
                rate = config.learning_rate * min(progress / config.warmup_share, 1 - progress)
                optimizer.param_groups[0]["lr"] = rate
                loss = (
                    model(collate(group, self._vocabulary, self._lexicon, self._nouns)) / config.batch_words
                )
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                total_loss += loss.item() / len(groups)
            report = (
                f"{stage}, epoch {epoch + 1}, {time.process_time():.0f} CPU-seconds: loss {total_loss:.3f}"
            )
            if model.adapter is None:
                graphs = Parser(self._weights(model)).parse_many(row.caption for row in self._held_out)
                result = score(self._held_out, (facts_of(graph.to_dict()) for graph in graphs))
                report += f", held-out F1 {result.f1:.2f}, set match {result.set_match:.2f}"
            logger.info(report)

    def _sample(self, examples: list[Example], share: float) -> list[Example]:
        return self._rng.sample(examples, round(share * len(examples)))

    def _weights(self, model: ParserModel) -> Weights:
        return Weights(self._vocabulary, self._lexicon, model.arrays())


def _chunks(sentences: list[list[str]]) -> Iterator[list[list[str]]]:
    for first in range(0, len(sentences), _SENTENCES_AT_ONCE):
        yield sentences[first : first + _SENTENCES_AT_ONCE]


def _with_nouns(structure: Structure, noun_heads: list[int]) -> Structure:
    """A noun that the teacher left out of every node becomes an object."""
    used = structure.used_words()
    added = [range(head, head + 1) for head in noun_heads if head not in used]
    return structure._replace(objects=structure.objects + added)
