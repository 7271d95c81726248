"""What the teacher is told about each word: how a pretrained encoder and spaCy read its sentence."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

if TYPE_CHECKING:
    from spacy.tokens import Doc

SPACY_MODEL = "en_core_web_sm"

_ENCODER_LAYERS = 4  # syntax is plainest in the middle of an encoder
_MAX_HEAD_OFFSET = 8
_SENTENCES_AT_ONCE = 64


class Context(NamedTuple):
    features: NDArray[np.float16]  # a row for each word
    noun_heads: list[int]


def noun_heads(doc: "Doc") -> list[int]:
    return [chunk.root.i for chunk in doc.noun_chunks if chunk.root.pos_ in {"NOUN", "PROPN"}]


class ContextReader:
    def __init__(self, encoder: str) -> None:
        """`encoder` is the name or folder of an uncased BERT-style model."""
        try:
            import spacy
        except ImportError as error:
            raise OSError(f"training needs the `spacy` extra, and spaCy's model {SPACY_MODEL}") from error
        from transformers import AutoModel, AutoTokenizer

        self._spacy = spacy.load(SPACY_MODEL, exclude=["ner", "lemmatizer"])
        self._tokenizer = AutoTokenizer.from_pretrained(encoder)
        self._encoder = AutoModel.from_pretrained(encoder).eval()
        del self._encoder.encoder.layer[_ENCODER_LAYERS:]
        offsets = range(-_MAX_HEAD_OFFSET, _MAX_HEAD_OFFSET + 1)
        labels = [*self._spacy.pipe_labels["tagger"], *self._spacy.pipe_labels["parser"], *offsets]
        self._columns = {label: column for column, label in enumerate(labels)}

    def __call__(self, sentences: Sequence[list[str]]) -> list[Context]:
        from spacy.tokens import Doc

        docs = self._spacy.pipe((Doc(self._spacy.vocab, words) for words in sentences), batch_size=256)
        return [
            Context(np.hstack([states, doc.tensor, self._syntax(doc)]).astype(np.float16), noun_heads(doc))
            for states, doc in zip(self._encode(sentences), docs, strict=True)
        ]

    def _syntax(self, doc: "Doc") -> NDArray[np.float32]:
        """Each word's tag, dependency label and distance to its head, one-hot."""
        rows = np.zeros((len(doc), len(self._columns)), dtype=np.float32)
        for word in doc:
            offset = max(-_MAX_HEAD_OFFSET, min(_MAX_HEAD_OFFSET, word.head.i - word.i))
            rows[word.i, [self._columns[label] for label in (word.tag_, word.dep_, offset)]] = 2
        return rows

    @torch.inference_mode()
    def _encode(self, sentences: Sequence[list[str]]) -> list[NDArray[np.float32]]:
        """The state at each word's last piece. Sentences of one length go together, so none is padded."""
        pieces = self._tokenizer(list(sentences), is_split_into_words=True, truncation=True)
        ids = pieces["input_ids"]
        found = {}
        for _, same in groupby(sorted(range(len(ids)), key=lambda i: len(ids[i])), lambda i: len(ids[i])):
            indices = list(same)
            for first in range(0, len(indices), _SENTENCES_AT_ONCE):
                group = indices[first : first + _SENTENCES_AT_ONCE]
                states = self._encoder(torch.tensor([ids[i] for i in group])).last_hidden_state.numpy()
                for i, rows in zip(group, states, strict=True):
                    last_piece = {word: piece for piece, word in enumerate(pieces.word_ids(i))}
                    found[i] = rows[[last_piece.get(word, 0) for word in range(len(sentences[i]))]]
        return [found[i] for i in range(len(ids))]
