"""The generated corpus: scenes of coloured shapes, with their captions and questions."""

import math
import random
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from PIL import Image, ImageDraw

SIDE = 224

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (240, 215, 30),
    "purple": (160, 60, 190),
}
RADII = {"small": (18, 22), "large": (34, 40)}

# Outlines as the distances of evenly spaced corners from the centre, and the angle of the first.
_OUTLINES = {
    "circle": ([0.9] * 48, 0),
    "square": ([1.1] * 4, 45),
    "triangle": ([1.1] * 3, -90),
    "star": ([1.1, 0.5] * 5, -90),
}
SHAPES = tuple(_OUTLINES)

_GAP = 12
_CLEAR_OFFSET = SIDE // 4
_SUPERSAMPLING = 2


@dataclass(frozen=True)
class Thing:
    """A coloured shape in a generated scene."""

    shape: str
    colour: str
    size: str
    x: float
    y: float
    radius: float

    def offsets_to(self, other: "Thing") -> dict[str, float]:
        """The number of pixels by which each relation holds."""
        right, down = self.x - other.x, self.y - other.y
        return {"to the left of": -right, "to the right of": right, "above": -down, "below": down}

    def relations_to(self, other: "Thing") -> list[str]:
        """The relations that anyone would agree on."""
        return [relation for relation, offset in self.offsets_to(other).items() if offset > _CLEAR_OFFSET]


def random_scene(rng: random.Random) -> list[Thing]:
    """Place two or three things apart. No shape or colour comes twice, so either names one."""
    count = rng.randint(2, 3)
    looks = [
        (shape, colour, rng.choice(list(RADII)))
        for shape, colour in zip(rng.sample(SHAPES, count), rng.sample(list(COLOURS), count), strict=True)
    ]
    while True:
        things = []
        for shape, colour, size in looks:
            radius = rng.uniform(*RADII[size])
            x, y = (rng.uniform(radius + _GAP / 2, SIDE - radius - _GAP / 2) for _ in range(2))
            things.append(Thing(shape, colour, size, x, y, radius))
        if all(_are_apart(a, b) for number, a in enumerate(things) for b in things[:number]):
            return things


def _are_apart(a: Thing, b: Thing) -> bool:
    return math.dist((a.x, a.y), (b.x, b.y)) > a.radius + b.radius + _GAP and bool(a.relations_to(b))


def draw_scene(things: list[Thing], rng: random.Random) -> Image.Image:
    side = SIDE * _SUPERSAMPLING
    image = Image.new("RGB", (side, side), (rng.randint(225, 250),) * 3)
    canvas = ImageDraw.Draw(image)
    for thing in things:
        distances, first_angle = _OUTLINES[thing.shape]
        tilt = rng.uniform(-10, 10)
        corners = []
        for number, distance in enumerate(distances):
            angle = math.radians(first_angle + tilt + 360 * number / len(distances))
            x, y = (distance * thing.radius * along(angle) for along in (math.cos, math.sin))
            corners.append(((thing.x + x) * _SUPERSAMPLING, (thing.y + y) * _SUPERSAMPLING))
        canvas.polygon(corners, fill=tuple(value + rng.randint(-12, 12) for value in COLOURS[thing.colour]))
    return image.reduce(_SUPERSAMPLING)


class SceneQuestion(NamedTuple):
    """A question about a generated scene, with its answer."""

    text: str
    answer: str
    question_type: str
    answer_type: str = "other"


def captions_of(things: list[Thing], rng: random.Random) -> list[str]:
    """Write a caption for each ordered pair of things."""

    def phrase(thing: Thing) -> str:
        return f"a {thing.size} {thing.colour} {thing.shape}"

    return [f"{phrase(a)} {rng.choice(a.relations_to(b))} {phrase(b)}" for a, b in permutations(things, 2)]


def questions_of(things: list[Thing], rng: random.Random) -> list[SceneQuestion]:
    """Write questions about a scene. Each has one right answer, which takes the image to find."""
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
