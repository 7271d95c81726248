import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.vqa.glove import glove_width, read_glove
from finetune.vqa.key_objects import KeyObjects, similarities
from finetune.vqa.metric import Annotation
from finetune.vqa.questions import Question
from finetune.vqa.spec import AttRegConfig
from pretrain.common.errors import InputError
from tests.finetune.vqa.small import write_glove
from tests.support import random_regions, shared

CLASSES = ["__background__", "man", "boy", "horse", "stop sign,stopsign", "okapi", "ride"]
VECTORS = {"man": (1, 0, 0), "boy": (0.8, 0.6, 0), "horse": (0, 1, 0), "pony": (0, 3, 1), "riding": (0, 0, 1)}


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    return write_glove(tmp_path_factory.mktemp("glove") / "vectors.txt", VECTORS | {"ride": (0, 0, 2)})


def finder(vectors, question, answer, **settings):
    examples = [Question(image=0, text=question, id=0, annotation=Annotation([answer]))]
    return KeyObjects(examples, CLASSES, vectors, AttRegConfig(**settings))


def image(classes):
    regions = random_regions(np.random.default_rng(0), count=len(classes))
    regions.class_ids = np.array([[CLASSES.index(name)] for name in classes], np.int32)
    return regions


def keys(key_objects, classes):
    return [
        name
        for name, is_key in zip(classes, key_objects.among([0], [image(classes)])[0], strict=True)
        if is_key
    ]


def test_nearness_is_the_cosine_and_identical_words_need_no_vector(vectors):
    table = similarities(["man", "okapi", "sign", "stopsign", "stop", "background"], CLASSES, vectors)
    assert table[0].tolist() == pytest.approx([0, 1, 0.8, 0, 0, 0, 0])
    assert [np.flatnonzero(row).tolist() for row in table[1:]] == [[5], [4], [4], [], []]


def test_the_nearest_regions_to_question_and_answer_are_key_objects(vectors):
    asked, seen = ("What is the man's pet?", "pony"), ["boy", "okapi", "horse", "man", "horse"]
    assert keys(finder(vectors, *asked, key_objects=1), seen) == ["man"]
    assert keys(finder(vectors, *asked, key_objects=2), seen) == ["horse", "man", "horse"]  # a tie
    assert keys(finder(vectors, *asked, key_objects=9), seen) == ["boy", "horse", "man", "horse"]
    assert keys(finder(vectors, *asked, min_similarity=0.9), ["boy", "okapi"]) == []


def test_batch_mates_do_not_change_key_objects(vectors):
    key_objects = finder(vectors, "Is the man riding?", "pony", key_objects=2)

    @given(st.lists(st.lists(st.sampled_from(CLASSES), min_size=1, max_size=8), min_size=1, max_size=4))
    def check(batch):
        marks = key_objects.among([0] * len(batch), [image(classes) for classes in batch])
        for row, classes in zip(marks, batch, strict=True):
            assert [classes[place] for place in np.flatnonzero(row)] == keys(key_objects, classes)

    check()


def test_with_spacy_only_nouns_count(vectors):
    pytest.importorskip("en_core_web_sm", reason="needs spaCy and its en_core_web_sm, which .ci/run installs")
    asked, seen = ("What is the man riding?", "horse"), ["ride", "man", "horse"]
    assert keys(finder(vectors, *asked), seen) == seen
    assert keys(finder(vectors, *asked, noun_tagger="en_core_web_sm"), seen) == ["man", "horse"]
    with pytest.raises(InputError, match="spacy download en_none"):
        finder(vectors, *asked, noun_tagger="en_none")


def test_real_glove():
    path = shared("formats/glove/glove.6B.50d.subset.txt")
    found = read_glove(path, {"the", "dog"})
    assert (glove_width(path), list(found), found["the"][0]) == (50, ["the"], pytest.approx(0.418))


def test_glove_as_it_is_saved(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_bytes("\ufeff3 2\r\nto 1 2 \r\n\r\nto name@x.org 3 4\r\na\u00a0b 5 6\r\n".encode())
    found = read_glove(path, {"to", "a", "a\u00a0b"})
    assert {word: vector.tolist() for word, vector in found.items()} == {"to": [1, 2], "a\u00a0b": [5, 6]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no word vectors"),
        ("a,1,2\n", "line 1"),
        ("a 1 2\nb 1\n", "line 2"),
        ("a 1 2\nb 1 nan\n", "line 2"),
    ],
)
def test_bad_glove(tmp_path, content, cause):
    (tmp_path / "vectors.txt").write_text(content)
    with pytest.raises(InputError, match=f"vectors.txt: .*{cause}"):
        read_glove(tmp_path / "vectors.txt", {"a", "b"})
