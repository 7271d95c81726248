"""Region features that someone else extracted, in the bottom-up detector's TSV layouts."""

import base64
import binascii
import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pretrain.errors import InputError
from pretrain.files import reading
from pretrain.regions.types import ExtractorInfo, Regions, top_classes

# The column count tells the layouts apart. Note that width and height swap places.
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

# Rows that hold only labels do not say how many classes there are: these are Visual Genome's.
_DEFAULT_LABEL_COUNT = 1600


@dataclass
class FeatureRow:
    place: str
    name: str
    fields: dict[str, bytes]

    def number(self, column: str) -> int:
        text = self.fields[column].strip()
        if not text.isdigit() or not 0 < int(text) < 2**31:
            shown = text[:20].decode(errors="replace")
            raise InputError(f"{self.place}: {column} is {shown!r}, not a positive whole number")
        return int(text)

    def array(self, column: str, dtype: str, width: int = -1) -> np.ndarray:
        """A base64 column, as one row per region."""
        count = self.number("count")
        try:
            values = np.frombuffer(base64.b64decode(self.fields[column], validate=True), dtype)
            values = values.reshape(count, width)
        except (binascii.Error, ValueError):
            values = np.empty(0)
        if not values.size:
            raise InputError(f"{self.place}: {column} is cut short, or is not base64 of {count} regions")
        if not (np.abs(values) <= np.finfo(np.float16).max).all():
            raise InputError(f"{self.place}: {column} holds a value that is not finite in fp16")
        return values


class FeatureTable:
    """One TSV file, or a folder of them. The first row sets the layout and the feature width."""

    def __init__(self, path: Path, name: str, class_names: list[str], attribute_names: list[str]) -> None:
        self.files = sorted(path.glob("[!.]*.tsv*")) if path.is_dir() else [path]
        first = next(self.rows(), None)
        if first is None:
            raise InputError(f"{path}: no feature rows")
        if isinstance(first, InputError):
            raise first
        self.info = ExtractorInfo("imported", name, first.array("features", "<f4").shape[1])
        self.columns = tuple(first.fields)
        if "distributions" in self.columns:
            self.info.class_scores = "distribution"
            self.info.class_count = first.array("distributions", "<f4").shape[1]
        elif "labels" in self.columns:
            self.info.class_scores = "label"
            self.info.class_count = 1 + (len(class_names) or _DEFAULT_LABEL_COUNT)
        if attribute_names:
            self.info.attribute_names = ["none", *attribute_names]
        if class_names:
            self.info.class_names = ["background", *class_names]
            if len(self.info.class_names) != self.info.class_count:
                raise InputError(
                    f"{path}: has {max(0, self.info.class_count - 1)} classes besides the background,"
                    f" but --class_names lists {len(class_names)}"
                )

    def rows(self) -> Iterator[FeatureRow | InputError]:
        """Each row, not yet decoded, or the reason why it is no row."""
        for file in self.files:
            with reading(file), file.open("rb", buffering=2**20) as lines:
                for number, line in enumerate(lines, 1):
                    if line.isspace():
                        continue
                    place = f"{file}: line {number}"
                    fields = line.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\t")
                    if columns := _LAYOUTS.get(len(fields)):
                        name = fields[0].strip().decode(errors="replace")
                        yield FeatureRow(place, name, dict(zip(columns, fields, strict=True)))
                    else:
                        yield InputError(
                            f"{place}: {len(fields)} tab-separated columns; a feature TSV has 6, 7, 10 or 13"
                        )

    def decode(self, row: FeatureRow) -> Regions:
        if tuple(row.fields) != self.columns:
            raise InputError(f"{row.place}: {len(row.fields)} columns; the first row has {len(self.columns)}")
        regions = Regions(
            np.array([row.number("width"), row.number("height")], np.int32),
            row.array("boxes", "<f4", 4),
            row.array("features", "<f4", self.info.feature_width).astype(np.float16),
        )
        # Label columns skip the background and "no attribute", which are class 0 everywhere else.
        if self.info.class_scores == "distribution":
            distributions = row.array("distributions", "<f4", self.info.class_count)
            regions.class_ids, regions.class_probabilities = top_classes(distributions)
        elif self.info.class_scores == "label":
            labels = row.array("labels", "<i8", 1) + 1
            if labels.min() < 0 or labels.max() >= self.info.class_count:
                raise InputError(
                    f"{row.place}: a label lies outside the {self.info.class_count - 1} classes;"
                    " list your detector's classes with --class_names"
                )
            regions.class_ids = labels.astype(np.int32)
            regions.class_probabilities = row.array("label_confidences", "<f4", 1).astype(np.float16)
        if "attributes" in self.columns:
            regions.attribute_ids = (row.array("attributes", "<i8", 1)[:, 0] + 1).astype(np.int32)
            confidences = row.array("attribute_confidences", "<f4", 1)[:, 0]
            regions.attribute_probabilities = confidences.astype(np.float16)
        return regions
