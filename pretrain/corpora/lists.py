"""Users' lists, in any of their usual formats: of images to exclude, and of the answers to choose from."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError
from pretrain.common.migrations import is_legacy_run
from pretrain.corpora.records import IMAGE_SUFFIXES, whole_number, without_secrets
from pretrain.corpora.rows import COLUMNS, MissingColumns, Roles, Row, TableOptions, columns_for
from pretrain.corpora.splits import held_out_splits
from pretrain.corpora.tables import is_json, is_json_lines, is_parquet, read_table, rows_with
from pretrain.corpora.text import (
    PICKLE_SUFFIXES,
    head_of,
    opened,
    read_document,
    read_lines,
    read_pickle,
    read_refs,
)
from sgparse.safe_text import without_surrogates
from sgparse.tables import DELIMITERS, cells_of, find_header

_LISTS = ("questions", "images", "annotations")

_JSON_LINE = re.compile(r"^[ \t]*(\{|\[(?!.*\.[a-zA-Z]{3,4}\s*$))", re.MULTILINE)
_NUMBER = re.compile(r"(\d+)(?:\.00?)?", re.ASCII)  # as a spreadsheet may have saved it
_LIKE_NUMBERS = re.compile(r"\d[\d\s.,']*(?:[eE]\+\d+)?")
# Karpathy's lists put the id after it, and Flickr's a caption's number.
_FILE_END = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?=[\s#]|$)", re.IGNORECASE)


_SplitsAndNames = Iterator[tuple[str, str]]


def read_image_list(path: Path, options: TableOptions | None = None) -> set[str]:
    """Read the names of the images that a file lists. Of a file with splits, those outside training."""
    options = options or TableOptions()
    # The column that was chosen for a command's own tables need not be in this one.
    columns = columns_for("split", image=(*options.chosen.get("image", ()), *COLUMNS["image"]))
    by_split = defaultdict(set)
    for split, name in _names(path, Roles(columns, TableOptions(options.encoding), optional=["split"])):
        by_split[split].add(name if is_legacy_run() else without_secrets(name))
    if not (names := set().union(*map(by_split.__getitem__, held_out_splits(by_split))) - {""}):
        raise InputError(f"{path}: names no image")
    return names


def _names(path: Path, roles: Roles) -> _SplitsAndNames:
    encoding = roles.options.encoding
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return _names_in_entries(path, read_refs(path), roles)
    if is_parquet(path):
        return _names_in_table(path, roles)
    if not _JSON_LINE.search(head := head_of(path, encoding)):
        return _names_in_text(path, roles)
    if head.lstrip().startswith("{") and is_json_lines(path, roles):
        return _names_in_table(path, roles)
    if isinstance(entries := read_document(path, encoding), dict):
        files = list(entries) if all(map(_FILE_END.search, entries)) else None
        entries = next((entries[key] for key in _LISTS if key in entries), files)
    if isinstance(entries, list):
        return _names_in_entries(path, entries, roles)
    return _names_in_table(path, roles)


def _names_in_table(path: Path, roles: Roles) -> _SplitsAndNames:
    for row in rows_with(path, roles):
        if "ref_id" in row.cells and "sentences" in row.cells:
            yield from _names_in_entries(path, [row.cells], roles)
        else:
            yield "" if is_legacy_run() else row.split, _plain_name([row["image"]], row.place)


def _names_in_entries(path: Path, entries: list[Any], roles: Roles) -> _SplitsAndNames:
    for number, entry in enumerate(entries):
        place, cells = f"{path}: entry {number}", entry if isinstance(entry, dict) else {"image": entry}
        # A ref's `file_name` is that of no file.
        keys = ["image_id", "split"] if "ref_id" in cells else [key for key in cells if isinstance(key, str)]
        names = roles.names_in([key for key in keys if cells.get(key) is not None])
        if (name := (row := Row(place, cells, names)).identifier("image")) is None:
            raise InputError(f"{place}: names no image in any of {', '.join(roles.columns['image'])}")
        yield _split_of(row), str(name)


def _split_of(row: Row) -> str:
    if is_legacy_run():  # it spared only the training images of Karpathy's files and of refs
        return "train" if "sentences" in row.cells and row.cells.get("split") in ("train", "restval") else ""
    return row.split


def _names_in_text(path: Path, roles: Roles) -> _SplitsAndNames:
    """Read a table where a header has several columns. Otherwise each line speaks for itself."""
    with opened(path, roles.options.encoding) as file:
        lines = [line.removeprefix("\ufeff") for line in file]
        header = find_header(
            enumerate(lines, 1), lambda cells: sum(map(bool, cells)) > 1 and roles.fit(cells)
        )
    above = lines[: header.number - 1] if header else lines
    rows = {number: _cells(line) for number, line in enumerate(above, 1) if line.strip()}
    is_one_column = any(len(cells) == 1 and _FILE_END.search(cells[0]) for cells in rows.values())
    for number, cells in rows.items():
        line = lines[number - 1].strip()
        if files := [file for cell in cells for file in _files_in(cell)]:
            if len(files) == 1 < len(cells) and line.endswith(files[0]) and (is_one_column or ", " in line):
                yield "", line  # a name with a comma in it
                files = [] if is_one_column else files
            yield from (("", file) for file in files)
        elif not header and not (len(cells) == 1 and roles.fit(cells)):
            yield "", _plain_name(cells, f"{path}: line {number}")
    if header:
        yield from _names_in_table(path, roles)


def _cells(line: str) -> list[str]:
    return list(filter(None, cells_of(line, max(DELIMITERS, key=line.count))))


def _files_in(cell: str) -> list[str]:
    ends = [end.end() for end in _FILE_END.finditer(cell)]
    return [cell[start:end].strip() for start, end in pairwise([0, *ends])]


def _plain_name(cells: list[str], place: str) -> str:
    """The name or id that stands alone in a row. A title passes for a name that no image has."""
    if len(cells) == 1 and (files := _files_in(cells[0])):
        return files[0]
    if len(cells) == 1 and _NUMBER.fullmatch(cells[0]):
        return whole_number(cells[0])
    if any(map(_LIKE_NUMBERS.fullmatch, cells)):
        raise InputError(
            f"{place}: cannot tell the image from {' | '.join(cells)[:80]!r};"
            " give a file name or one plain id a line, or a header with image_id"
        )
    return cells[0] if cells else ""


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
    """Read an answer a line. A lone empty line counts: the standard list has an empty answer."""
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
