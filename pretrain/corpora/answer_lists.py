"""Files that list the answers which a model chooses from."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.corpora.columns import columns_for
from pretrain.corpora.tables import MissingColumns, is_json, read_table
from pretrain.corpora.text import PICKLE_SUFFIXES, head_of, read_document, read_lines, read_pickle
from sgparse.safe_text import without_surrogates


def read_answers(path: Path) -> list[str]:
    """Read an answer a line, a table's `answer` column, or a list or numbered answers in JSON or a pickle."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if suffixes & {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"}:
        answers = _in_table(path)
    elif path.suffix.lower() in PICKLE_SUFFIXES:
        answers = _in_content(path, read_pickle(path))
    elif ".json" in suffixes or is_json(head_of(path, "utf-8")):
        answers = _in_content(path, read_document(path, "utf-8"))
    else:
        answers = _in_lines(path)
    if not any(answers):
        raise InputError(f"{path}: lists no answers")
    [(commonest, count)] = Counter(answers).most_common(1)
    if count > 1:
        raise InputError(f"{path}: lists the answer {commonest!r} {count} times")
    return answers


def _in_lines(path: Path) -> list[str]:
    """An answer a line. A lone empty line counts: the standard list has an empty answer."""
    answers = [line.strip() for line in "".join(read_lines(path, "utf-8")).strip().split("\n")]
    if all("\t" in answer for answer in answers if answer) and any(answers):
        raise InputError(f"{path}: has several columns; save it as .tsv, with `answer` above the answers")
    return [answer for answer in answers if answer] if answers.count("") > 1 else answers


def _in_table(path: Path) -> list[str]:
    try:
        return [row["answer"] for row in read_table(path, columns_for("answer"))]
    except MissingColumns:
        if path.suffix.lower() not in (".csv", ".tsv") or any(map(_has_cells, lines := _in_lines(path))):
            raise
        return lines


def _has_cells(line: str) -> bool:
    return line.startswith('"') or any(mark in line for mark in ",;\t")


def _in_content(path: Path, content: Any) -> list[str]:
    if isinstance(content, dict) and all(type(number) is int for number in content.values()):
        content = _in_order(path, list(content), list(content.values()))
    elif isinstance(content, dict) and all(str(key).isdecimal() for key in content):
        content = _in_order(path, list(content.values()), list(map(int, content)))
    if not isinstance(content, list) or not all(type(answer) in (str, int) for answer in content):
        raise InputError(f'{path}: is neither a list of answers nor an object like {{"yes": 0, "no": 1}}')
    return [without_surrogates(str(answer)) for answer in content]


def _in_order(path: Path, answers: list[str], numbers: Sequence[int]) -> list[str]:
    if sorted(numbers) != list(range(first := min(numbers, default=0), first + len(numbers))):
        raise InputError(f"{path}: its numbers must count the answers, each once and without a gap")
    return [answers[place] for place in sorted(range(len(numbers)), key=numbers.__getitem__)]
