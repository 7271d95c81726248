"""The files of SugarCrepe, SugarCrepe++ and VALSE, as their authors publish them. A file is a category."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, Field, StringConstraints, TypeAdapter

from pretrain.common.errors import InputError
from pretrain.common.files import validating
from pretrain.corpora.text import head_of, read_document

_FEWEST_VOTES = 2  # of VALSE's three annotators; its authors call the other items invalid
# By the key that tells each from the later ones.
_BENCHMARKS = {"caption2": "sugarcrepe_pp", "negative_caption": "sugarcrepe", "foil": "valse"}

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@dataclass
class Item:
    image: Annotated[_Text, Field(validation_alias=AliasChoices("filename", "image_file"))]
    foil: Annotated[_Text, Field(validation_alias=AliasChoices("negative_caption", "foil"))]
    caption: _Text
    caption2: _Text | None = None
    """SugarCrepe++'s paraphrase, which must score above the foil too."""
    votes: Annotated[int, Field(validation_alias=AliasPath("mturk", "caption"))] = _FEWEST_VOTES


Categories = dict[tuple[str, str], list[Item]]
"""By the benchmark and the category's name."""


def read_foils(paths: Sequence[Path]) -> Categories:
    """From files, and from all the JSON files under folders."""
    categories: Categories = {}
    for path in paths:
        if not (files := sorted(path.rglob("[!.]*.json")) if path.is_dir() else [path]):
            raise InputError(f"{path}: holds no .json files")
        for file in files:
            benchmark, items = _read_category(file)
            if categories.setdefault((benchmark, file.stem), items) != items:
                raise InputError(f"{file}: another file of {benchmark} has this name")
    return categories


def _read_category(path: Path) -> tuple[str, list[Item]]:
    content = read_document(path, "utf-8") if head_of(path, "utf-8").lstrip()[:1] in "[{" else None
    entries: Any = dict(enumerate(content)) if isinstance(content, list) else content
    first = next(iter(entries.values()), None) if isinstance(entries, dict) else None
    for key, benchmark in _BENCHMARKS.items():
        if isinstance(first, dict) and key in first:
            with validating(path):
                items = TypeAdapter(dict[int | str, Item]).validate_python(entries)
            if key == "caption2" and (lacking := [name for name in items if not items[name].caption2]):
                raise InputError(f"{path}: {lacking[0]}: has no caption2")
            return benchmark, [item for item in items.values() if item.votes >= _FEWEST_VOTES]
    raise InputError(
        f"{path}: is not of SugarCrepe, SugarCrepe++ or VALSE: it is no JSON with negative_caption or foil"
    )
