"""Parquet files, a few rows at a time, also with images inside as the Hugging Face hub stores them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pretrain.common.errors import InputError, first_line
from pretrain.corpora.rows import Roles, Row
from pretrain.corpora.text import start_of

_ROWS_PER_BATCH, _IMAGES_PER_BATCH = 1024, 16


def is_parquet(path: Path) -> bool:
    return start_of(path) == b"PAR1" or path.suffix.lower() == ".parquet"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # slow to import, and rarely needed

    try:
        # Without the buffer, a whole column of a row group would be read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(f"{path}: is not a readable Parquet file: {first_line(error)}") from error


def image_columns(path: Path) -> list[str]:
    """Those that may hold an image's bytes: alone, or as the hub's `bytes` and `path`."""
    with _opened(path) as file:
        return [column.name for column in file.schema_arrow if _is_binary(column) or _is_hub_image(column)]


def _is_binary(column: Any) -> bool:
    return str(column.type) in ("binary", "large_binary", "binary_view")


def _is_hub_image(column: Any) -> bool:
    return str(column.type).startswith("struct") and {part.name for part in column.type} == {"bytes", "path"}


def rows_and_images(path: Path, roles: Roles, image_column: str = "") -> Iterator[tuple[Row, bytes | None]]:
    """Each row, and the bytes in its `image_column`. Any other image counts as its path, and is not read."""
    with _opened(path) as file:
        pictured = [column.name for column in file.schema_arrow if _is_hub_image(column)]
        header = [column.name for column in file.schema_arrow if not _is_binary(column)]
        if roles.missing_in(header):
            raise roles.refusal(f"{path}: has no column for", header)
        wanted = [f"{name}.path" if name in pictured else name for name in header if name != image_column]
        size = _IMAGES_PER_BATCH if image_column else _ROWS_PER_BATCH
        batches = file.iter_batches(size, columns=[*wanted, *filter(None, [image_column])], use_threads=False)
        for number, cells in enumerate((cells for batch in batches for cells in batch.to_pylist()), 1):
            image = cells.get(image_column)
            cells |= {name: cells[name] and cells[name]["path"] for name in pictured}
            row = roles.row(f"{path}: row {number}", {name: cells[name] for name in header})
            yield row, image["bytes"] if isinstance(image, dict) else image
