"""The base of the baselines, which read whole words through a GRU or an LSTM, and the blind baseline."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import tokenizers
import torch
from pydantic import PositiveInt
from tokenizers import Regex, normalizers
from torch import Tensor, nn

from finetune.vqa.glove import read_glove
from finetune.vqa.models.base import Encoded, VqaModel
from finetune.vqa.models.inputs import spread
from pretrain.common.migrations import refuse
from pretrain.model.config import Dropout
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.primitives import QuickDropout
from pretrain.model.tokenizer import Tokenizer

log = logging.getLogger(__name__)

UNKNOWN = "[UNK]"
_GLOVE_STD = 0.4
_MAX_UNKNOWN_SHARE = 0.5


@dataclass
class WordModelConfig:
    """The `model` keys of every `WordModel`."""

    max_tokens: PositiveInt = 14
    """Questions are cut to this many words."""
    word_width: PositiveInt = 300
    """The vectors of `data.glove` replace it with their own."""
    dropout: Dropout = 0.0


class WordModel(VqaModel):
    """A VQA model that reads a question as whole words, through a GRU or an LSTM."""

    spelling: ClassVar[dict[str, str]] = {"[,?]": "", "'s": " 's"}
    """Patterns and their replacements, applied in lower case before a question is split at blanks."""
    words: nn.Embedding

    @classmethod
    def new_tokenizer(cls, config: WordModelConfig, questions: Sequence[str]) -> Tokenizer:
        replacements = [normalizers.Replace(Regex(old), new) for old, new in cls.spelling.items()]
        normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase(), *replacements])
        # Spelling never reaches across a blank, so each distinct piece is normalised just once.
        pieces = {piece for question in questions for piece in question.split()}
        words = sorted({word for piece in pieces for word in normalizer.normalize_str(piece).split()})
        vocabulary = {word: number for number, word in enumerate([UNKNOWN, *words])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, UNKNOWN))
        backend.normalizer, backend.pre_tokenizer = normalizer, tokenizers.pre_tokenizers.WhitespaceSplit()
        return Tokenizer(backend, mask_token=UNKNOWN)

    def build_reader(self, recurrence: type[nn.GRU | nn.LSTM], width: int) -> None:
        self.words = nn.Embedding(self.tokenizer.size, self.config.word_width)
        self.reader = recurrence(self.config.word_width, width, batch_first=True)

    @torch.no_grad()
    def start_text(self, glove: Path | None) -> None:
        weight, vocabulary = self.words.weight, self.tokenizer.vocabulary
        if glove is None:
            weight.normal_(std=_GLOVE_STD)[vocabulary[UNKNOWN]] = 0
            log.info("no --data.glove: the %d word embeddings start at random", len(vocabulary))
            return
        vectors = read_glove(glove, vocabulary)
        weight.zero_()
        for word, vector in vectors.items():
            weight[vocabulary[word]] = torch.from_numpy(vector)
        log.info(f"{glove} has {len(vectors):,} of the {len(vocabulary):,} words; the others start at zero")

    def check_vocabulary(self, questions: Sequence[str], source: Path) -> None:
        """Refuse to keep the vocabulary of the model `source` if it cannot read most of `questions`."""
        ids = self.tokenizer.encode(questions[:: 1 + len(questions) // 10_000], self.config.max_tokens).ids
        share = (ids == self.tokenizer.vocabulary[UNKNOWN]).mean()
        message = f"{source} keeps its vocabulary, which lacks {share:.1%} of the words asked"
        if share > _MAX_UNKNOWN_SHARE:
            refuse(f"{message}; train without --init")
        elif share:
            log.warning(message)

    def read(self, text: TextInput) -> Tensor:
        """The state after each word, [B, L, D]. Filler comes last in the grid, so no word has seen it."""
        return self.reader(self.words(spread(text.token_ids, text.layout.grid)))[0]

    def read_to_end(self, text: TextInput) -> Tensor:
        """The state after each question's last word, [B, D]."""
        states = self.read(text)
        last_words = text.layout.grid.occupied.sum(1) - 1
        return states.take_along_dim(last_words[:, None, None], 1)[:, 0]


@dataclass
class QuestionOnlyConfig(WordModelConfig):
    """The `model` keys of the blind baseline."""

    width: PositiveInt = 512


class QuestionOnly(WordModel):
    """A blind baseline, which shows what the questions alone give away."""

    config_type = QuestionOnlyConfig
    exposes_attention = False

    def build(self) -> tuple[int, int]:
        width = self.config.width
        self.build_reader(nn.GRU, width)
        self.classifier = nn.Sequential(QuickDropout(self.config.dropout), nn.Linear(width, width), nn.ReLU())
        return width, width

    def encode(self, text: TextInput, regions: RegionInput) -> Encoded:
        question = self.read_to_end(text)
        return Encoded(question, self.classifier(question))
