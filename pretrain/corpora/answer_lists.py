"""The answers that a VQA head chooses from, in the order of its outputs."""

from collections import Counter
from pathlib import Path

from pydantic import TypeAdapter

from pretrain.corpora.refs import PICKLE_SUFFIXES, read_refs
from pretrain.errors import InputError
from pretrain.files import read_json, read_text, validating


def read_answers(path: Path) -> list[str]:
    """A list in JSON or a pickle, or an answer a line. A lone empty line counts, as in the standard list."""
    if path.suffix.lower() == ".json":
        answers = read_json(path, list[str])
    elif path.suffix.lower() in PICKLE_SUFFIXES:
        with validating(path):
            answers = TypeAdapter(list[str]).validate_python(read_refs(path))
    else:
        answers = [line.strip() for line in read_text(path).strip().split("\n")]
        if answers.count("") > 1:
            answers = [answer for answer in answers if answer]
    if not any(answers):
        raise InputError(f"{path}: lists no answers")
    [(commonest, count)] = Counter(answers).most_common(1)
    if count > 1:
        raise InputError(f"{path}: lists the answer {commonest!r} {count} times")
    return answers
