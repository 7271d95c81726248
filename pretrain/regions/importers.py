"""Regions that someone else extracted: class names, bottom-up TSVs and npz files, as checked `Regions`."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Literal, NamedTuple

import numpy as np
import pybase64
from numpy.lib.npyio import NpzFile

from pretrain.common.errors import InputError
from pretrain.common.files import reading
from pretrain.common.migrations import refuse
from pretrain.corpora.text import read_lines
from pretrain.regions.types import BACKGROUND, ExtractorInfo, FeatureSignature, Regions, top_classes

MAX_UNPACKED_BYTES = 2**28

_DOUBTFUL_FIRST_LINES = {
    *("background", "bg", "none", "n/a", "no object", "no attribute", "unlabeled", "unlabelled"),
    *("name", "names", "class", "classes", "class_name", "label", "labels", "category", "attribute"),
}
# Rows that hold only labels do not say how many classes there are: these are Visual Genome's.
_DEFAULT_LABEL_COUNT = 1600
_ROWS_CONSULTED = 32
_LEAST_PIXEL_EXTENT = 1.5
_FP16_MAX = float(np.finfo(np.float16).max)

# Only these members of an npz are opened, and never as pickles, which its `info` is.
_MEMBERS = {
    "features": ("x", "features", "feat"),
    "boxes": ("bbox", "boxes"),
    "width": ("image_w", "img_w", "image_width"),
    "height": ("image_h", "img_h", "image_height"),
    "distributions": ("cls_prob",),
}

MAX_LINE_BYTES = 2**26
_MAX_NAME_BYTES = 1000

# A TSV's column count tells its layout. Note that width and height swap places.
_ORIGINAL = ("id", "width", "height", "count", "boxes", "features")
_LXMERT = (
    *("id", "height", "width", "labels", "label_confidences", "attributes", "attribute_confidences"),
    *("count", "boxes", "features"),
)
_LAYOUTS = {
    len(columns): columns
    for columns in (
        _ORIGINAL,
        (*_ORIGINAL, "distributions"),
        _LXMERT,
        (*_LXMERT, "distributions", "attribute_distributions", "class_scores"),
    )
}
# The type of each array that is used, and its width per region; -1 is any.
_ARRAYS = {
    "boxes": ("<f4", 4),
    "features": ("<f4", -1),
    "distributions": ("<f4", -1),
    "labels": ("<i8", 1),
    "label_confidences": ("<f4", 1),
    "attributes": ("<i8", 1),
    "attribute_confidences": ("<f4", 1),
}


class Names(NamedTuple):
    """The names of classes and attributes, without index 0. A name may be synonyms, joined by commas."""

    classes: list[str]
    attributes: list[str]


def read_names(path: Path) -> list[str]:
    """Read a name a line, as in objects_vocab.txt. A first line `__background__` is left out."""
    names = [line.strip() for line in read_lines(path, "utf-8") if line.strip()]
    if names and names[0].startswith(("[", "{")):
        raise InputError(f"{path}: looks like JSON; give one name a line")
    if any("__background__" in name for name in names[1:]):
        raise InputError(f"{path}: __background__ is index 0, so it may only be the first line")
    if names and re.search(r"__.*__|_background_", names[0]):
        del names[0]
    elif names and names[0].casefold() in _DOUBTFUL_FIRST_LINES:
        refuse(
            f"{path}: line 1: {names[0]!r} may be index 0 or a header, which would shift every name;"
            f" write {BACKGROUND} in its place, or on a line above it if it is a real name"
        )
    if not names:
        raise InputError(f"{path}: lists no names")
    return names


class _Form(NamedTuple):
    """What all rows of one detector have in common."""

    feature_width: int
    class_scores: Literal["distribution", "label", "none"]
    distribution_width: int


@dataclass
class FeatureRow:
    """One image's arrays, each with a row per region. Label columns skip the background."""

    place: str
    width: int
    height: int
    boxes: np.ndarray
    features: np.ndarray
    distributions: np.ndarray | None = None
    labels: np.ndarray | None = None
    label_confidences: np.ndarray | None = None
    attributes: np.ndarray | None = None
    attribute_confidences: np.ndarray | None = None

    @property
    def form(self) -> _Form:
        if self.distributions is not None:
            return _Form(self.features.shape[1], "distribution", self.distributions.shape[1])
        return _Form(self.features.shape[1], "none" if self.labels is None else "label", 0)

    def regions(self, info: ExtractorInfo) -> Regions:
        """Convert the row to the stored form, or refuse it if it does not fit `info`."""
        for name, array in vars(self).items():
            if isinstance(array, np.ndarray) and not -_FP16_MAX <= array.min() <= array.max() <= _FP16_MAX:
                raise InputError(f"{self.place}: {name} holds a value that is not finite in fp16")
        width, scores, classes = self.form
        if width != info.feature_width:
            raise InputError(f"{self.place}: has {width} features, but the first have {info.feature_width}")
        if scores != info.class_scores or classes not in (0, info.class_count):
            raise InputError(f"{self.place}: has other class scores than the first images")
        if self.boxes.max() < _LEAST_PIXEL_EXTENT < min(self.width, self.height):
            raise InputError(f"{self.place}: its boxes are shares of the image's size; give them in pixels")

        size = np.array([self.width, self.height], np.int32)
        regions = Regions(size, self.boxes.astype(np.float32), self.features.astype(np.float16))
        if self.distributions is not None:
            regions.class_ids, regions.class_probabilities = top_classes(self.distributions)
        elif self.labels is not None and self.label_confidences is not None:
            regions.class_ids = (self.labels + 1).astype(np.int32)
            regions.class_probabilities = self.label_confidences.astype(np.float16)
            if regions.class_ids.min() < 0 or regions.class_ids.max() >= info.class_count:
                raise InputError(
                    f"{self.place}: a label lies outside the {info.class_count - 1} classes;"
                    " list your detector's classes with --class_names"
                )
        if self.attributes is not None and self.attribute_confidences is not None:
            regions.attribute_ids = (self.attributes[:, 0] + 1).astype(np.int32)
            regions.attribute_probabilities = self.attribute_confidences[:, 0].astype(np.float16)
        return regions


def describe_import(
    source: object,
    rows: Iterable[FeatureRow | InputError],
    name: str,
    class_names: list[str],
    attribute_names: list[str],
) -> ExtractorInfo:
    """Describe imported features. The first few rows vote on their form, as any one may be damaged."""
    first = list(islice(rows, _ROWS_CONSULTED))
    if not (readable := [row for row in first if isinstance(row, FeatureRow)]):
        raise InputError(str(first[0]) if first else f"{source}: holds no features")
    width, scores, class_count = mode(row.form for row in readable)
    if scores == "label":
        class_count = 1 + (len(class_names) or _DEFAULT_LABEL_COUNT)
    if class_names and 1 + len(class_names) != class_count:
        raise InputError(
            f"{source}: has {max(0, class_count - 1)} classes besides the background,"
            f" but --class_names lists {len(class_names)}"
        )
    features = (row.features for row in readable)
    sound = [each for each in features if each.shape[1] == width and abs(each).max() <= _FP16_MAX]
    return ExtractorInfo(
        *("imported", name, width, class_count, scores),
        class_names=[BACKGROUND, *class_names] if class_names else [],
        attribute_names=["none", *attribute_names] if attribute_names else [],
        signature=FeatureSignature.of(sound) if sound else None,
    )


def read_npz(content: bytes, place: str) -> FeatureRow:
    arrays = _arrays(content, place)
    for role, names in _MEMBERS.items():
        if role not in arrays and role != "distributions":
            raise InputError(f"{place}: has no {role} (under {' or '.join(names)})")
    boxes = arrays["boxes"]
    if boxes.ndim != 2 or 4 not in boxes.shape or not boxes.size:
        raise InputError(f"{place}: its boxes have the shape {boxes.shape}, not (regions, 4)")
    boxes = boxes if boxes.shape[1] == 4 else boxes.T

    def by_region(role: str) -> np.ndarray:
        shape = arrays[role].shape
        if len(shape) != 2 or not all(shape) or len(boxes) not in shape:
            raise InputError(f"{place}: its {role} have the shape {shape}, for {len(boxes)} boxes")
        if shape[0] == shape[1] > 1:
            raise InputError(f"{place}: its {role} are square, so it is unclear which axis is the regions'")
        return arrays[role] if shape[0] == len(boxes) else arrays[role].T

    def side(role: str) -> int:
        if arrays[role].size != 1 or not 1 <= arrays[role].item() < 2**31:
            raise InputError(f"{place}: its {role} is not one positive number")
        return int(arrays[role].item())

    distributions = by_region("distributions") if "distributions" in arrays else None
    return FeatureRow(place, side("width"), side("height"), boxes, by_region("features"), distributions)


def _arrays(content: bytes, place: str) -> dict[str, np.ndarray]:
    try:
        with NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            members = archive.zip.infolist() if archive.zip else []
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
            return {
                role: np.asarray(archive[present[0]], np.float32)
                for role, names in _MEMBERS.items()
                if (present := [name for name in names if name in archive.files])
            }
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise InputError(f"{place}: is not a readable npz file: {error}") from error


class Line(NamedTuple):
    """Where a row lies in its file."""

    name: str | None
    """None if the line is empty."""
    offset: int
    length: int


def name_in(line: bytes) -> str:
    name = line[:_MAX_NAME_BYTES].removeprefix(codecs.BOM_UTF8).partition(b"\t")[0]
    return name.strip().decode(errors="replace")


def scan_lines(path: Path, start: int, end: int) -> Iterator[Line]:
    """Yield the lines that begin in bytes [start, end), so that chunks of a file can be scanned apart."""
    with reading(path), path.open("rb", buffering=2**20) as file:
        if start:
            file.seek(start - 1)
            file.readline(MAX_LINE_BYTES)
        offset = file.tell()
        while offset < end and (line := file.readline(MAX_LINE_BYTES)):
            if len(line) == MAX_LINE_BYTES:
                raise InputError(
                    f"{path}: the line at byte {offset:,} is longer than {MAX_LINE_BYTES:,} bytes"
                )
            yield Line(None if line.isspace() else name_in(line), offset, len(line))
            offset += len(line)


def _cells(line: bytes) -> Iterator[bytes]:
    """Yield a line's cells. `split` looks at one byte at a time, which is slow on cells this long."""
    start = 0
    while (end := line.find(b"\t", start)) >= 0:
        yield line[start:end]
        start = end + 1
    yield line[start:]


def read_tsv_row(line: bytes, place: str) -> FeatureRow:
    """Read one image's line, whose arrays are in base64."""
    cells = list(_cells(line.rstrip()))
    if len(cells) not in _LAYOUTS:
        raise InputError(f"{place}: {len(cells)} tab-separated columns; a feature TSV has 6, 7, 10 or 13")
    fields = dict(zip(_LAYOUTS[len(cells)], cells, strict=True))

    if not name_in(line):
        raise InputError(f"{place}: names no image")

    def number(column: str) -> int:
        text = fields[column].strip()[:20]
        if not text.isdigit() or not 0 < int(text) < 2**31:
            shown = text.decode(errors="replace")
            raise InputError(f"{place}: {column} is {shown!r}, not a positive whole number")
        return int(text)

    def array(column: str, dtype: str, width: int) -> np.ndarray:
        with suppress(ValueError):
            values = np.frombuffer(pybase64.b64decode(fields[column], validate=True), dtype)
            if values.size:
                return values.reshape(count, width)
        raise InputError(f"{place}: {column} is cut short, or is not base64 of {count} regions")

    count = number("count")
    arrays = {column: array(column, *form) for column, form in _ARRAYS.items() if column in fields}
    return FeatureRow(place, number("width"), number("height"), **arrays)
