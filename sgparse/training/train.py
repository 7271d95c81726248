"""The training loop. Each epoch draws a fresh mixture of FACTUAL, labelled and generated sentences."""

import logging
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

import torch
from torch import nn

from sgparse.model.lexicon import LITERAL
from sgparse.model.vocabulary import Vocabulary
from sgparse.model.weights import Weights
from sgparse.parser import Parser
from sgparse.score import Row, facts_of, score
from sgparse.training.alignment import align
from sgparse.training.batches import collate, group_by_length
from sgparse.training.conventions import conform, is_comparable, mark_omissions
from sgparse.training.encoder import EncoderModel, load_piece_vectors, pretrained_encoder
from sgparse.training.examples import Example
from sgparse.training.generator import Grammar, collect_phrases
from sgparse.training.model import ModelConfig, ParserModel
from sgparse.training.tables import count_features, count_lexicon

logger = logging.getLogger(__name__)

_SENTENCES_AT_ONCE = 300


@dataclass(frozen=True)
class TrainConfig:
    """The settings of a training run."""

    seed: int = 0
    epochs: int = 6
    epochs_done: int = 0
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    encoder_layers: int = 4  # none makes the fast parser
    encoder_hidden: int = 1024
    # In each epoch: all labelled sentences, and this many of each other kind.
    phrases: int = 18_000
    generated: int = 9_000
    taught: int = 9_000
    batch_words: int = 768
    bfloat16: bool = False
    learning_rate: float = 1.5e-3
    encoder_rate_share: float = 0.15
    warmup_steps: int = 150
    weight_decay: float = 0.05
    held_out_share: float = 0.02
    model: ModelConfig = field(default_factory=ModelConfig)


def hold_out(rows: Sequence[Row], config: TrainConfig) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those on which to report progress. Every seed holds out the same."""
    shuffled = random.Random(0).sample(rows, len(rows))
    count = max(1, round(config.held_out_share * len(rows)))
    return shuffled[count:], shuffled[:count]


def teach(teacher: Weights, sentences: Sequence[list[str]]) -> Iterator[Example]:
    parser = Parser(teacher)
    for first in range(0, len(sentences), _SENTENCES_AT_ONCE):
        chunk = sentences[first : first + _SENTENCES_AT_ONCE]
        yield from map(Example, chunk, parser.analyse(chunk))


class Trainer:
    """Trains a parser on FACTUAL's `rows`, `labelled` sentences, and those `taught` by another parser.

    `start` lends its vocabulary, and the parameters that fit.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        labelled: list[Example],
        taught: list[Example],
        config: TrainConfig,
        start: Weights | None = None,
    ) -> None:
        self._config = config
        self._rng = random.Random(f"{config.seed} {config.epochs_done}")
        torch.manual_seed(config.seed)
        rows, self._held_out = hold_out(rows, config)
        self._phrases = [example for row in rows if (example := align(row)) and is_comparable(example)]
        if not self._phrases:
            raise ValueError("there is no caption to train on whose words match its graph")
        mark_omissions(self._phrases)
        for example in self._phrases:
            conform(example)
        self._labelled, self._taught = list(map(conform, labelled)), taught
        self._grammar, self._borrowed = Grammar(), collect_phrases(self._phrases)
        if config.generated and not all(chain(*(table.values() for table in self._borrowed))):
            raise ValueError("the captions are too few to generate sentences from; give --generated 0")
        logger.info(
            "%d of FACTUAL's %d captions aligned, %d more held out; %d labelled sentences, %d taught",
            *(len(self._phrases), len(rows), len(self._held_out), len(labelled), len(taught)),
        )
        others = self._labelled + taught + self._generate(3 * config.generated)
        self._lexicon = count_lexicon(self._phrases, others)
        if start:
            self._vocabulary = start.vocabulary
        else:
            known = count_features(example.words for example in self._phrases + others)
            self._vocabulary = Vocabulary(
                known, *load_piece_vectors(config.encoder, config.model.vector_width)
            )
        self._model = self._new_model(start)
        self._optimizer = self._new_optimizer()
        self._steps = 0

    def _new_model(self, start: Weights | None) -> ParserModel:
        config = self._config
        model = ParserModel(config.model, self._vocabulary.known, len(self._lexicon.templates))
        if config.encoder_layers:
            pieces, outputs = list(self._vocabulary.pieces), sum(model.encoded_widths)
            model.encoder = pretrained_encoder(config.encoder, pieces, config.encoder_layers, outputs)
            if start and (bias := start.parameters.get("encoder.layers.0.up.bias")) is not None:
                self._prune(model.encoder, len(bias))  # only for the shapes
        if start:
            old = {template: row for row, template in enumerate(start.lexicon.templates)}
            rows = [old.get(template, old[LITERAL]) for template in self._lexicon.templates]
            for name, value in model.state_dict().items():
                if (known := start.parameters.get(name)) is not None:
                    value.copy_(torch.from_numpy(known[rows] if ".templates." in name else known))
        if model.encoder:
            self._prune(model.encoder, config.encoder_hidden)
        return model

    def _prune(self, encoder: EncoderModel, hidden: int) -> None:
        examples = self._rng.choices(self._mixture(), k=_SENTENCES_AT_ONCE)
        encoder.prune([list(map(self._vocabulary.pieces_of, example.words)) for example in examples], hidden)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        groups: dict[float, list[nn.Parameter]] = {}
        for name, parameter in self._model.named_parameters():
            is_pretrained = name.startswith("encoder.") and not name.startswith("encoder.output")
            groups.setdefault(self._config.encoder_rate_share if is_pretrained else 1, []).append(parameter)
        return torch.optim.AdamW(
            [{"params": parameters, "share": share} for share, parameters in groups.items()],
            betas=(0.9, 0.98),
            weight_decay=self._config.weight_decay,
            fused=True,
        )

    def train(self) -> Iterator[Weights]:
        """Train, and yield the weights after each epoch."""
        config = self._config
        for epoch in range(config.epochs_done, config.epochs):
            batches = group_by_length(self._mixture(), config.batch_words, self._rng)
            loss = fmean(
                self._step(batch, progress=(epoch + (step + 0.5) / len(batches)) / config.epochs)
                for step, batch in enumerate(batches)
            )
            weights = Weights(self._vocabulary, self._lexicon, self._model.arrays())
            graphs = Parser(weights).parse_many(row.caption for row in self._held_out)
            result = score(self._held_out, (facts_of(graph.to_dict()) for graph in graphs))
            logger.info(
                "epoch %d, %.0f CPU-seconds: loss %.3f, held-out F1 %.2f, set match %.2f",
                *(epoch + 1, time.process_time(), loss, result.f1, result.set_match),
            )
            yield weights

    def _step(self, batch: list[Example], progress: float) -> float:
        config = self._config
        self._steps += 1
        rate = config.learning_rate * min(self._steps / config.warmup_steps, 1 - progress)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["share"]
        loss = (
            self._model(collate(batch, self._vocabulary, self._lexicon), config.bfloat16) / config.batch_words
        )
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(loss.item())

    def _mixture(self) -> list[Example]:
        config = self._config
        drawn = (
            self._rng.sample(examples, min(count, len(examples)))
            for examples, count in [(self._phrases, config.phrases), (self._taught, config.taught)]
        )
        return [*self._labelled, *chain.from_iterable(drawn), *self._generate(config.generated)]

    def _generate(self, count: int) -> list[Example]:
        return [self._grammar.generate(self._rng, self._borrowed) for _ in range(count)]
