"""A user's own table with an image column and a caption column."""

from collections.abc import Iterable, Iterator

from pretrain.corpora.json_stream import read_list
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.corpora.tables import Columns, MissingColumns, read_table, values_of_object
from pretrain.errors import InputError

IMAGE_COLUMNS = (
    *("file_name", "file", "file_path", "image_path", "image_file", "image_name", "image", "img", "path"),
    *("photo", "picture", "image_id", "url", "image_url"),
)
CAPTION_COLUMNS = ("caption", "captions", "text", "sentence", "description", "alt_text", "title")


def columns_of(file: CaptionFile) -> Columns:
    return {
        "image": [file.image_column] if file.image_column else IMAGE_COLUMNS,
        "caption": [file.caption_column] if file.caption_column else CAPTION_COLUMNS,
        "id": ["image_id"],
        **({"split": ["split"]} if file.splits else {}),
    }


def read_own_table(file: CaptionFile) -> Iterator[Record]:
    rows = read_table(file.path, columns_of(file), file.encoding, optional=["id"], lists=["caption"])
    return _records(file, ((f"{file.path}: line {row.line}", row.values) for row in rows))


def read_own_list(file: CaptionFile) -> Iterator[Record]:
    """The same rows as one JSON list."""
    columns = columns_of(file)
    rows = (
        (place, values)
        for place, entry in read_list(file.path, file.encoding, "", object)
        for values in values_of_object(entry, place, columns, optional=["id"], lists=["caption"])
    )
    return _records(file, rows)


def _records(file: CaptionFile, rows: Iterable[tuple[str, dict[str, str]]]) -> Iterator[Record]:
    row, last_place = -1, ""
    wanted, seen = {split.casefold() for split in file.splits}, set()
    try:
        for place, values in rows:
            row, last_place = row + (place != last_place), place  # a list of captions is one row
            seen.add(split := values.get("split", "").casefold())
            if wanted and split not in wanted:
                file.account.skipped["rows_of_other_splits"] += 1
            elif not values["image"]:
                file.account.skip("bad_lines", f"{place}: names no image")
            elif URL.match(values["image"]):
                yield file.record_of_url(place, values["image"], row, values["caption"])
            else:
                name = values["image"].replace("\\", "/").removeprefix("./")
                identifier = image_id(values.get("id") or name)
                yield Record(identifier, name, [values["caption"]], coco_id_in(name), place=place)
    except MissingColumns as error:
        raise InputError(
            f"{error}; name yours with --image_column and --caption_column, or the layout with --format"
        ) from error
    if absent := wanted - seen:
        raise InputError(f"{file.path}: no row is of the split {min(absent)}")
