"""Captions in COCO's JSON layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

import sgparse
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.errors import InputError
from pretrain.files import read_json


@dataclass(slots=True)
class _Image:
    id: int | str
    file_name: str = ""


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    caption: Annotated[str, Field(max_length=sgparse.MAX_CHARACTERS)]


@dataclass
class _CaptionFile:
    images: list[_Image]
    annotations: list[_Annotation]


def read_coco_captions(path: Path) -> list[Record]:
    content = read_json(path, _CaptionFile)
    records: dict[str, Record] = {}
    for number, image in enumerate(content.images):
        record = Record(image_id(image.id), image.file_name, coco_id=coco_id_in(image.file_name))
        first = records.setdefault(record.id, record)
        if first.file != record.file:
            raise InputError(
                f"{path}: images[{number}]: id {image.id} names both {first.file} and {record.file}"
            )
    for number, annotation in enumerate(content.annotations):
        owner = records.get(image_id(annotation.image_id))
        if owner is None:
            raise InputError(
                f"{path}: annotations[{number}]: image_id {annotation.image_id} is not among the images"
            )
        owner.captions.append(annotation.caption)
    return list(records.values())
