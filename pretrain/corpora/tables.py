"""The one reader of users' tables: delimited text, JSON in its usual shapes, and Parquet."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import ijson  # type: ignore[import-untyped]

from pretrain.common.errors import InputError, first_line
from pretrain.corpora.records import without_secrets
from pretrain.corpora.rows import KEY, Columns, Roles, Row, TableOptions
from pretrain.corpora.text import head_of, json_events, opened, read_lines, read_list, start_of
from sgparse.tables import (
    DELIMITERS,
    MAX_LINE_CHARACTERS,
    MAX_LINES_ABOVE_HEADER,
    BadLine,
    Header,
    cells_of,
    find_header,
    numbered_lines,
    plain,
    read_cells,
    read_rows,
)

_ROWS_PER_BATCH, _IMAGES_PER_BATCH = 1024, 16
_ESCAPED_FORMULA = re.compile(r"'+\s*[=+\-@]")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')


def is_json(head: str) -> bool:
    """Whether a file that begins with `head` holds JSON objects. A caption may begin with a bracket too."""
    return bool(_JSON_START.match(head))


def read_table(
    path: Path,
    columns: Columns,
    options: TableOptions | str = "utf-8",
    optional: Collection[str] = (),
    lists: Collection[str] = (),
) -> Iterator[Row]:
    """Yield a table's rows that are not empty. The format is told from the content, and text may be gzipped.

    `columns` gives each role's names, and `options` the user's choices or just an encoding. The table may
    lack the roles in `optional`, and have several columns for those in `lists`: see `Row.texts`.
    """
    options = TableOptions(options) if isinstance(options, str) else options
    return rows_with(path, Roles(columns, options, optional, lists))


def rows_with(path: Path, roles: Roles) -> Iterator[Row]:
    """The rows of a table whose columns play these roles."""
    encoding = roles.options.encoding
    if is_parquet(path):
        return (row for row, _ in rows_and_images(path, roles))
    if not is_json(head := head_of(path, encoding)):
        return _delimited_rows(path, roles)
    if head.lstrip().startswith("["):
        entries: Iterator[tuple[str, Any]] = read_list(path, encoding, "", object)
    else:
        entries = _lines(path, encoding) if is_json_lines(path, roles) else _entries_of_object(path, roles)
    return (roles.row(place, entry) for place, entry in entries)


def is_json_lines(path: Path, roles: Roles) -> bool:
    """Whether the first line is a whole object, and not a document that holds the rows."""
    with opened(path, roles.options.encoding) as file:
        lines = filter(str.strip, iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""))
        first, *others = islice(lines, 2)
    try:
        entry = _parse(first, "")
    except InputError:
        return bool({".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes})
    return bool(others) or roles.fit(list(entry))


def _lines(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield (place := f"{path}: line {number}"), _parse(line, place)


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line, parse_float=Decimal, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: is not one JSON object: {error.msg} at column {error.colno}") from error
    except (RecursionError, ValueError, ArithmeticError) as error:
        raise InputError(f"{place}: is nested too deeply, or has a number of absurd size") from error


def _entries_of_object(path: Path, roles: Roles) -> Iterator[tuple[str, Any]]:
    """The rows in `{"data": [row, ...]}` or `{key: row, ...}`, or the object itself as the only row."""
    encoding = roles.options.encoding
    if (rows_key := _key_of_rows(path, roles)) not in (KEY, ""):
        yield from read_list(path, encoding, rows_key, object)
        return
    with json_events(path, encoding) as events:
        if rows_key:
            for key, entry in ijson.kvitems(events, ""):
                yield (
                    f"{path}: {without_secrets(key)}",
                    entry | {KEY: key} if isinstance(entry, dict) else entry,
                )
        else:
            yield from ((str(path), entry) for entry in ijson.items(events, ""))


def _key_of_rows(path: Path, roles: Roles) -> str:
    """The key of the one list whose rows fit; `KEY` if the values are rows; empty if the object is one."""
    keys: dict[str, list[str]] = defaultdict(list)
    rows_key, fitting_values, closest = "", 0, list[str]()
    with json_events(path, roles.options.encoding) as events:
        for prefix, event, value in events:
            if event == "map_key":
                keys[prefix].append(value)
            elif event == "end_map" and prefix:
                header, top = keys.pop(prefix, []), keys[""][-1]
                if prefix == f"{top}.item" and top != rows_key and roles.fit(header):
                    if rows_key:
                        raise InputError(
                            f"{path}: has rows under {rows_key} and {top}; give each its own file"
                        )
                    rows_key = top
                if rows_key:
                    continue
                # One value that fits may be a header such as COCO's `info`, with the rows still to come.
                if prefix == top and (fitting_values := fitting_values + roles.fit([*header, KEY])) > 1:
                    return KEY
                if prefix in (top, f"{top}.item"):
                    closest = min(header, closest or header, key=lambda each: len(roles.missing_in(each)))
    if rows_key or roles.fit(keys[""]):
        return rows_key
    if fitting_values == len(keys[""]) == 1:
        return KEY
    closest = min(closest or keys[""], keys[""], key=lambda each: len(roles.missing_in(each)))
    raise roles.refusal(f"{path}: has no key for", closest if roles.missing_in(closest) else keys[""])


def _delimited_rows(path: Path, roles: Roles) -> Iterator[Row]:
    """The rows below the first line that names the columns; the delimiter is the one that makes it so."""
    with opened(path, roles.options.encoding) as file:
        lines, named = numbered_lines(file), None
        if not (first := find_header(lines, roles.fit)):
            raise _no_header(path, roles)
        columns = _unique_names(first, roles)
        for number, header, cells in read_rows(lines, first, roles.columns_in):
            if header is not named:
                named, columns = header, _unique_names(header, roles)
                names = roles.names_in(columns)
                needed = 1 + max((columns.index(names[role][0]) for role in roles.required), default=0)
            if any(cells := list(map(_cell_text, cells[: len(columns)]))):
                by_name = dict(zip_longest(columns, cells, fillvalue=""))
                yield Row(f"{path}: line {number}", by_name, names, len(cells) < needed)


def _cell_text(cell: str) -> str:
    """A cell without the apostrophe that keeps a spreadsheet from running the text as a formula."""
    return (cell[1:] if cell.startswith("'") and _ESCAPED_FORMULA.match(cell) else cell).strip()


def _no_header(path: Path, roles: Roles) -> InputError:
    top = list(islice(read_lines(path, roles.options.encoding), MAX_LINES_ABOVE_HEADER + 1))
    if not any(map(str.strip, top)):
        return InputError(f"{path}: is empty")
    tried = (cells_of(line, mark) for line in top for mark in sorted(DELIMITERS, key=line.count)[::-1])
    return roles.refusal(
        f"{path}: no header names", min(tried, key=lambda cells: len(roles.missing_in(cells)))
    )


def _unique_names(header: Header, roles: Roles) -> list[str]:
    """The header's names. One that is repeated gets a number, as in pandas, unless a role needs it."""
    counts, earlier, names = Counter(map(plain, header.cells)), Counter[str](), []
    for role, (name, *_) in roles.names_in(header.cells).items():
        if counts[plain(name)] > 1 and role not in roles.lists:
            raise BadLine(header.number, f"two columns are named {name}")
    for name in map(_cell_text, header.cells):
        names.append(f"{name}.{earlier[name]}" if earlier[name] else name)
        earlier[name] += 1
    return names


def read_headless(
    path: Path, encoding: str, fits: Callable[[list[str]], object]
) -> Iterator[tuple[int, list[str] | None]]:
    """The line number and cells of each row of a table without a header; None for a row out of shape.

    The first rows that `fits` accepts give the delimiter and the number of columns.
    """
    top = list(islice(read_lines(path, encoding), MAX_LINES_ABOVE_HEADER))
    fitting = {mark: [*filter(fits, (cells_of(line, mark) for line in top))] for mark in DELIMITERS}
    delimiter = max(DELIMITERS, key=lambda mark: len(fitting[mark]))
    [(width, _)] = Counter(map(len, fitting[delimiter])).most_common(1) or [(2, 0)]
    with opened(path, encoding) as file:
        for number, cells in read_cells(numbered_lines(file), delimiter):
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells if fits(cells) and not any(cells[width:]) else None


def is_parquet(path: Path) -> bool:
    return start_of(path) == b"PAR1" or path.suffix.lower() == ".parquet"


@contextmanager
def _parquet_file(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import, and rarely needed

    try:
        # Without the buffer, a whole column of a row group would be read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"{path}: is not a readable Parquet file: {first_line(error)}") from error


def image_columns(path: Path) -> list[str]:
    """The Parquet columns that may hold an image's bytes: alone, or as the hub's `bytes` and `path`."""
    with _parquet_file(path) as file:
        return [column.name for column in file.schema_arrow if _is_binary(column) or _is_hub_image(column)]


def _is_binary(column: Any) -> bool:
    return str(column.type) in ("binary", "large_binary", "binary_view")


def _is_hub_image(column: Any) -> bool:
    return str(column.type).startswith("struct") and {part.name for part in column.type} == {"bytes", "path"}


def rows_and_images(path: Path, roles: Roles, image_column: str = "") -> Iterator[tuple[Row, bytes | None]]:
    """Yield each row of a Parquet file, and the bytes in `image_column`. Other images count as paths."""
    with _parquet_file(path) as file:
        with_images = [column.name for column in file.schema_arrow if _is_hub_image(column)]
        header = [column.name for column in file.schema_arrow if not _is_binary(column)]
        if roles.missing_in(header):
            raise roles.refusal(f"{path}: has no column for", header)
        wanted = [f"{name}.path" if name in with_images else name for name in header if name != image_column]
        size = _IMAGES_PER_BATCH if image_column else _ROWS_PER_BATCH
        batches = file.iter_batches(size, columns=[*wanted, *filter(None, [image_column])], use_threads=False)
        for number, cells in enumerate((cells for batch in batches for cells in batch.to_pylist()), 1):
            image = cells.get(image_column)
            cells |= {name: cells[name] and cells[name]["path"] for name in with_images}
            row = roles.row(f"{path}: row {number}", {name: cells[name] for name in header})
            yield row, image["bytes"] if isinstance(image, dict) else image
