"""Karpathy's `dataset_coco.json` and `dataset_flickr30k.json`, with their splits."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from pretrain.common.errors import InputError
from pretrain.corpora.json_stream import read_list
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.records import Record, clean_name, coco_id_in, image_id

log = logging.getLogger(__name__)

TRAINING_SPLITS = ("train", "restval")


@dataclass(slots=True)
class _Sentence:
    raw: str


@dataclass(slots=True)
class _Image:
    filename: str
    split: str
    sentences: list[_Sentence]
    filepath: str = ""
    cocoid: int | None = None


def read_karpathy(file: CaptionFile) -> Iterator[Record]:
    wanted, seen = set(file.splits or TRAINING_SPLITS), set()
    for place, image in read_list(file.path, file.encoding, "images", _Image):
        seen.add(image.split)
        coco_id = image.cocoid or coco_id_in(image.filename)
        name = f"{image.filepath}/{image.filename}" if image.filepath else image.filename
        captions = [sentence.raw for sentence in image.sentences]
        identifier, is_other = image_id(coco_id or image.filename), image.split not in wanted
        yield Record(identifier, clean_name(name), captions, coco_id, place=place, of_other_split=is_other)
    if seen and not (seen & wanted and seen >= set(file.splits)):
        raise InputError(f"{file.path}: its splits are {', '.join(sorted(seen))}; choose some with --split")
    if not file.splits and seen - wanted:
        log.info("%s: left out %s; --split chooses others", file.path, " and ".join(sorted(seen - wanted)))
