"""From FACTUAL's rows to weights."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from sgparse.parser import Parser
from sgparse.training.alignment import align
from sgparse.training.batches import collate, group_by_length
from sgparse.training.factual import Row, score
from sgparse.training.joining import Joiner
from sgparse.training.model import ModelConfig, ParserModel, summed_loss
from sgparse.training.tables import count_features, count_lexicon, count_nouns
from sgparse.training.vectors import PieceVectors
from sgparse.vocabulary import Vocabulary
from sgparse.weights import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainConfig:
    seed: int = 0
    epochs: int = 10
    batch_words: int = 512
    learning_rate: float = 4e-3
    warmup_share: float = 0.03
    weight_decay: float = 0.05
    joined_share: float = 0.3  # joined captions for each real one, drawn afresh every epoch
    held_out_share: float = 0.04
    model: ModelConfig = field(default_factory=ModelConfig)


def hold_out(rows: Sequence[Row], config: TrainConfig) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those on which to report progress and choose settings."""
    shuffled = random.Random(config.seed).sample(rows, len(rows))
    count = max(1, round(config.held_out_share * len(rows)))
    return shuffled[count:], shuffled[:count]


def train(rows: Sequence[Row], piece_vectors: PieceVectors, config: TrainConfig) -> Weights:
    rng = random.Random(config.seed)
    torch.manual_seed(config.seed)
    rows, held_out = hold_out(rows, config)
    examples = [example for row in rows if (example := align(row))]
    if not examples:
        raise ValueError("there is no caption to train on whose words match its graph")
    logger.info("aligned %d of %d captions; %d more are held out", len(examples), len(rows), len(held_out))

    vocabulary = Vocabulary(count_features(examples), *piece_vectors)
    lexicon, nouns, joiner = count_lexicon(examples), count_nouns(examples), Joiner(examples, rng)
    model = ParserModel(config.model, vocabulary.known, len(lexicon.templates))
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.98), weight_decay=config.weight_decay, fused=True
    )
    # These arrays share their memory with the model, so they follow it through training.
    weights = Weights(vocabulary, lexicon, {name: p.numpy() for name, p in model.state_dict().items()})

    for epoch in range(config.epochs):
        joined = joiner.sample(round(config.joined_share * len(examples)))
        groups = group_by_length([*examples, *joined], config.batch_words, rng)
        total_loss = 0.0
        for step, group in enumerate(groups, 1):
            progress = (epoch + step / len(groups)) / config.epochs
            rate = config.learning_rate * min(progress / config.warmup_share, 1 - progress)
            optimizer.param_groups[0]["lr"] = rate
            batch = collate(group, vocabulary, lexicon, nouns)
            logits = model(batch.ids_BTF, batch.vectors_BTD, batch.pairs_P3)
            loss = summed_loss(logits, batch) / config.batch_words
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            total_loss += loss.item()
        result = score(held_out, Parser(weights).parse_many(row.caption for row in held_out))
        logger.info(
            "epoch %d: loss %.3f, held-out F1 %.2f, set match %.2f",
            epoch + 1,
            total_loss / len(groups),
            *result,
        )
    return weights
