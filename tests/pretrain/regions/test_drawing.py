import pytest
from PIL import Image

from pretrain.regions.images import Outline, draw_outlines


def drawn(label):
    picture = Image.new("RGB", (200, 40))
    draw_outlines(picture, [Outline([0, 0, 199, 39], label, "white")])
    return picture.tobytes()


def test_each_accented_letter_has_its_own_shape():
    letters = "eéèïñßøłő\u2013\u03bb\u0436\U0010fffd"  # no font has the last
    assert len(set(map(drawn, letters))) == len(letters)


@pytest.mark.parametrize(("given", "shown"), [("cafe\u0301", "café"), ("a\ud83d", "a\\ud83d")])
def test_text_is_drawn_in_whatever_form_it_comes(given, shown):
    assert drawn(given) == drawn(shown)
