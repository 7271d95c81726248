"""Captions and questions about a generated scene."""

import random
from itertools import permutations
from typing import NamedTuple

from pretrain.corpora.scenes import Thing


class SceneQuestion(NamedTuple):
    text: str
    answer: str
    question_type: str
    answer_type: str = "other"


def captions_of(things: list[Thing], rng: random.Random) -> list[str]:
    """One caption for each ordered pair of things."""

    def phrase(thing: Thing) -> str:
        return f"a {thing.size} {thing.colour} {thing.shape}"

    return [f"{phrase(a)} {rng.choice(a.relations_to(b))} {phrase(b)}" for a, b in permutations(things, 2)]


def questions_of(things: list[Thing], rng: random.Random) -> list[SceneQuestion]:
    """No question gives its answer away: without the image, all that are possible are about as likely."""
    questions = [SceneQuestion("How many shapes are there?", str(len(things)), "how many", "number")]
    for thing in things:
        questions += [
            SceneQuestion(f"What colour is the {thing.shape}?", thing.colour, "what colour"),
            SceneQuestion(f"What shape is the {thing.colour} object?", thing.shape, "what shape"),
            SceneQuestion(f"What size is the {thing.shape}?", thing.size, "what size"),
        ]
    a, b = rng.sample(things, 2)
    relation = rng.choice(a.relations_to(b))
    holds = rng.random() < 0.5
    subject, other = (a, b) if holds else (b, a)
    text = f"Is the {subject.shape} {relation} the {other.shape}?"
    return [*questions, SceneQuestion(text, "yes" if holds else "no", "is the", "yes/no")]
