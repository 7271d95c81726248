"""AttReg's key objects: the regions whose class is nearest to what a question and its answer name."""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from finetune.vqa.glove import Vectors, glove_width, read_glove
from finetune.vqa.joining import annotations_of
from finetune.vqa.metric import commonest_answer
from finetune.vqa.questions import Question
from finetune.vqa.spec import AttRegConfig
from pretrain.common.errors import InputError
from pretrain.regions.types import BACKGROUND, Regions

log = logging.getLogger(__name__)

TIE = 1e-5
_WORD = re.compile(r"[^\W_]+")


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _nouns(texts: Iterable[str], tagger: str) -> Iterable[list[str]]:
    try:
        import spacy
    except ImportError:
        raise InputError("attreg.noun_tagger needs spaCy: pip install 'scenevil[spacy]'") from None
    try:
        pipeline = spacy.load(tagger, exclude=["parser", "ner", "lemmatizer", "senter"])
    except OSError:
        raise InputError(
            f"attreg.noun_tagger: spaCy has no pipeline {tagger!r}; try `python -m spacy download {tagger}`"
        ) from None
    for document in pipeline.pipe(texts):
        yield _words(" ".join(token.text for token in document if token.pos_ in ("NOUN", "PROPN")))


def _directions(phrases: Sequence[list[str]], vectors: Vectors, width: int) -> NDArray[np.float32]:
    """Each phrase's mean vector at length 1, or zero if none of its words has one."""
    sums = np.zeros((len(phrases), width), np.float32)
    for row, phrase in zip(sums, phrases, strict=True):
        row += sum(vectors.get(word, 0) for word in phrase)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)


def similarities(words: Sequence[str], class_names: Sequence[str], glove: Path) -> NDArray[np.float32]:
    """Compute cosines, [words, classes]. A class such as "tv, telly" counts by its nearest synonym."""
    synonyms = [
        (number, phrase)
        for number, name in enumerate(class_names)
        for phrase in map(_words, name.split(","))
        if phrase and name not in (BACKGROUND, "N/A")
    ]
    phrases = [phrase for _, phrase in synonyms]
    vectors, width = read_glove(glove, set(words).union(*phrases)), glove_width(glove)
    cosines = _directions(phrases, vectors, width) @ _directions([[w] for w in words], vectors, width).T
    places = {word: place for place, word in enumerate(words)}
    table = np.zeros((len(class_names), len(words)), np.float32)
    for (number, phrase), row in zip(synonyms, cosines, strict=True):
        table[number] = np.maximum(table[number], row)
        if phrase[-1] in places:  # also where GloVe lacks the word; "traffic light" is a "light"
            table[number, places[phrase[-1]]] = 1
    return table.T.copy()


class KeyObjects:
    """Finds the key objects of each training question among its image's regions."""

    def __init__(
        self, questions: Sequence[Question], class_names: Sequence[str], glove: Path, config: AttRegConfig
    ) -> None:
        self.count, self.class_names = config.key_objects, class_names
        answers = map(commonest_answer, annotations_of(questions))
        pairs = list(zip((question.text for question in questions), answers, strict=True))
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        words_of_texts = _nouns(texts, config.noun_tagger) if config.noun_tagger else map(_words, texts)
        vocabulary: dict[str, int] = {}
        numbered = {
            text: [vocabulary.setdefault(word, len(vocabulary)) for word in words]
            for text, words in zip(texts, words_of_texts, strict=True)
        }
        # Example e owns the words from starts[e] to starts[e + 1].
        self.words = np.array([word for pair in pairs for text in pair for word in numbered[text]], np.int64)
        self.starts = np.cumsum([0, *(len(numbered[text]) + len(numbered[answer]) for text, answer in pairs)])
        self.scores = similarities(list(vocabulary), class_names, glove)
        self.scores[self.scores <= config.min_similarity] = 0
        named = int(self.scores.any(0).sum())
        if not named:
            raise InputError(f"{glove}: no word of the questions is near any of the shards' class names")
        log.info(f"key objects: the questions and answers name {named:,} of {len(class_names):,} classes")

    @property
    def fingerprint(self) -> str:
        """A hash of which words are near which classes. The cosines' last bits differ between processors."""
        return hashlib.sha256(self.words.tobytes() + (self.scores > 0).tobytes()).hexdigest()

    def among(self, examples: Sequence[int], images: Sequence[Regions]) -> NDArray[np.bool_]:
        """Mark the key objects, [B, K]. Regions that tie with the last key object are key objects too."""
        scores = np.zeros((len(images), max(len(image.boxes) for image in images)), np.float32)
        for row, example, image in zip(scores, examples, images, strict=True):
            classes = image.likeliest_classes(self.class_names)
            words = self.words[self.starts[example] : self.starts[example + 1]]
            row[: len(image.boxes)] = self.scores[words[:, None], classes].max(0, initial=0)
        last_key = np.sort(scores)[:, -min(self.count, scores.shape[1])]
        return (scores > 0) & (scores >= last_key[:, None] - TIE)
