"""Telling a caption file's layout from its content, and reading it as records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import sgparse
from pretrain.common.errors import InputError
from pretrain.corpora.layouts import published
from pretrain.corpora.layouts.caption_file import URL, CaptionFile, read_json_object, read_own_table, roles_of
from pretrain.corpora.records import Record
from pretrain.corpora.rows import MissingColumns
from pretrain.corpora.splits import split_of_image, splits_of_files
from pretrain.corpora.tables import is_json, is_parquet
from pretrain.corpora.text import head_of, json_events
from sgparse.tables import DELIMITERS, BadLine, cells_of, find_header

LAYOUTS: dict[str, Callable[[CaptionFile], Iterator[Record]]] = {
    "coco": published.read_coco,
    "karpathy": published.read_karpathy,
    "visual-genome": published.read_visual_genome,
    "conceptual": published.read_conceptual,
    "sbu-json": published.read_sbu_json,
    "sbu-lines": published.read_sbu_lines,
    "flickr": published.read_flickr,
    "table": read_own_table,
    "json-list": read_own_table,
    "llava": read_own_table,
    "json-object": read_json_object,
}
# Files that hold no captions themselves, and the layout that each completes.
_COMPANIONS = {"image-data": "visual-genome", "urls": "sbu-lines"}

_LAYOUT_BY_KEY = {
    "annotations.item": "coco",
    "images.item.sentences": "karpathy",
    "image_urls.item": "sbu-json",
    "item.regions": "visual-genome",
    "item.conversations": "llava",
}


def layout_of(file: CaptionFile) -> str:
    if is_parquet(file.path):
        return "table"
    if is_json(head := head_of(file.path, file.encoding)):
        return _json_layout(file)
    lines = [line for line in head.split("\n") if line.strip()][:10]
    if not lines:
        raise InputError(f"{file.path}: is empty")
    if all(URL.match(line) and len(line.split()) == 1 for line in lines):
        return "urls"
    if layout := _headless_layout(lines[:1]):
        return layout
    try:
        if find_header(enumerate(head.split("\n"), 1), roles_of(file).fit):
            return "table"
    except BadLine:  # the table's reader explains it
        return "table"
    return "sbu-lines" if published.urls_beside(file.path) else _headless_layout(lines) or "table"


def _headless_layout(lines: list[str]) -> str | None:
    for delimiter in DELIMITERS:
        rows = [cells_of(line, delimiter) for line in lines]
        if any(map(published.is_flickr_row, rows)):
            return "flickr"
        if any(map(published.is_conceptual_row, rows)):
            return "conceptual"
    return None


def _json_layout(file: CaptionFile) -> str:
    """Tell a JSON file's layout, reading no further than the first entry of the first list that shows it."""
    keys, objects, texts = set(), 0, 0
    with json_events(file.path, file.encoding) as events:
        for prefix, event, _ in events:
            if prefix in _LAYOUT_BY_KEY:
                return _LAYOUT_BY_KEY[prefix]
            objects, texts = objects + (event == "start_map"), texts + (event == "string")
            if event == "end_map" and prefix in ("", "item", "images.item"):
                break
            keys.add(prefix)
    if "images" in keys or "annotations" in keys:
        return "coco"
    if keys >= {"item.coco_id", "item.flickr_id", "item.url"}:
        return "image-data"
    if objects == 1 and texts and "item" not in keys and not roles_of(file).names_in(list(keys)):
        return "json-object"
    return "json-list" if "item" in keys or keys == {""} else "table"


def read_captions(files: Sequence[CaptionFile], layout: str | None = None) -> Iterator[Record]:
    """Read these files as records. Their layouts are told at once, to refuse a wrong file early."""
    layouts = [layout or layout_of(file) for file in files]
    if len(files) == 2:
        for main, other in ((0, 1), (1, 0)):
            if completed := _COMPANIONS.get(layout_of(files[other]) if layout else layouts[other]):
                return _checked([replace(files[main], companion=files[other].path)], [layout or completed])
    for file, name in zip(files, layouts, strict=True):
        if name in _COMPANIONS:
            raise InputError(
                f"{file.path}: holds no captions; give --captions this file and the one that does"
            )
    return _checked(files, layouts)


def _records(file: CaptionFile, layout: str) -> Iterator[Record]:
    try:
        yield from LAYOUTS[layout](file)
    except MissingColumns as error:
        raise InputError(f"{error}, or the layout with --format: {', '.join(LAYOUTS)}") from error


def _checked(files: Sequence[CaptionFile], layouts: Sequence[str]) -> Iterator[Record]:
    captions, splits = 0, splits_of_files([file.path for file in files])
    for file, layout, split in zip(files, layouts, splits, strict=True):
        before = captions
        for record in _records(file, layout):
            if any(len(caption) > sgparse.MAX_CHARACTERS for caption in record.captions):
                raise InputError(
                    f"{record.place}: a caption has at most {sgparse.MAX_CHARACTERS:,} characters"
                )
            if file.image_name and not record.url:
                raise InputError(f"{record.place}: --image_name is for URLs, but this names its image itself")
            captions += sum(bool(caption.strip()) for caption in record.captions)
            record.split = record.split or split or split_of_image(record.file)
            yield record
        if captions == before:
            raise InputError(
                f"{file.path}: holds no captions in the layout {layout}; --format takes {', '.join(LAYOUTS)}"
            )
        file.stats.check_damage(file.path, "bad_lines", captions + file.stats.skipped["bad_lines"])
