import json
import random
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.corpora.scenes import COLOURS, draw_scene, questions_of, random_scene

DIRECTIONS = {"left": (1, -1), "right": (1, 1), "above": (0, -1), "below": (0, 1)}


@given(st.integers())
def test_answers_agree_with_the_pixels(seed):
    rng = random.Random(seed)
    things = random_scene(rng)
    pixels = np.asarray(draw_scene(things, rng)).astype(int)
    areas = {name: np.abs(pixels - colour).max(2) <= 12 for name, colour in COLOURS.items()}
    centres = {thing.shape: np.argwhere(areas[thing.colour]).mean(0) for thing in things}

    for text, answer, question_type, _ in questions_of(things, rng):
        words = text.rstrip("?").split()
        if question_type == "how many":
            assert int(answer) == sum(area.sum() > 200 for area in areas.values())
        elif question_type == "what colour":
            assert areas[answer][tuple(centres[words[-1]].astype(int))]
        elif question_type == "what is":
            [(axis, sign)] = [DIRECTIONS[word] for word in words if word in DIRECTIONS]
            offsets = {shape: sign * (centre - centres[words[-1]])[axis] for shape, centre in centres.items()}
            assert [shape for shape, offset in offsets.items() if offset > 2] == [answer]


def test_the_command_writes_splits_that_share_no_image(vil_pretrain, tmp_path):
    assert vil_pretrain("scenes", "--out", tmp_path, "--train", 5, "--val", 2, "--test", 3).status == 0
    files = [
        image["file_name"]
        for split in ("train", "val", "test")
        for image in json.loads((tmp_path / f"captions_{split}.json").read_text())["images"]
    ]
    assert len({(tmp_path / "images" / file).read_bytes() for file in files}) == 10
    vil_pretrain("scenes", "--out", tmp_path).refused("not empty")


def test_a_full_disk_is_named_with_the_picture(vil_pretrain, tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.Image.Image.save", lambda *_, **__: Path("/dev/full").write_text("x"))
    assert "1.png: could not be written: No space left" in vil_pretrain("scenes", "--out", tmp_path).err
