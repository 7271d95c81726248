"""Captions and questions about a generated scene."""

import random
from itertools import permutations
from typing import NamedTuple

from pretrain.corpora.scenes.pictures import Thing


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
    """Each has one right answer, which takes the image to find."""
    questions = [SceneQuestion("How many shapes are there?", str(len(things)), "how many", "number")]
    for thing in things:
        questions += [
            SceneQuestion(f"What colour is the {thing.shape}?", thing.colour, "what colour"),
            SceneQuestion(f"What shape is the {thing.colour} object?", thing.shape, "what shape"),
            SceneQuestion(f"What size is the {thing.shape}?", thing.size, "what size"),
        ]
    relative = [
        SceneQuestion(f"What is {relation} the {b.shape}?", a.shape, "what is")
        for a, b in permutations(things, 2)
        for relation in a.relations_to(b)
        if all(other.offsets_to(b)[relation] < 0 for other in things if other not in (a, b))
    ]
    return questions + rng.sample(relative, min(2, len(relative)))
