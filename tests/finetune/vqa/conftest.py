import numpy as np
import pytest

from tests.finetune.vqa import small
from tests.support import write_questions


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    return write_questions(tmp_path_factory.mktemp("questions"), images=20)


@pytest.fixture(scope="session")
def named_shards(tmp_path_factory):
    return small.named_shards(tmp_path_factory.mktemp("named"))


@pytest.fixture(scope="session")
def glove(tmp_path_factory):
    words = ["what", "colour", "circle", "square", "red", "wall"]
    vectors = dict(zip(words, np.eye(len(words)), strict=True))
    return small.write_glove(tmp_path_factory.mktemp("glove") / "glove.txt", vectors)


@pytest.fixture(scope="session")
def data_flags(named_shards, questions):
    files = ["--data.questions", questions[0], "--data.annotations", questions[1]]
    return ["--data.shards", named_shards, *files]
