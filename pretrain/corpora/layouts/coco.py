"""Captions in COCO's JSON layout, of 2014 and 2017, which VizWiz has too."""

from collections.abc import Iterator
from dataclasses import dataclass

from pretrain.common.errors import InputError
from pretrain.corpora.json_stream import read_list
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.records import Record, clean_name, coco_id_at, coco_id_in, image_id


@dataclass(slots=True)
class CocoImage:
    id: int | str
    file_name: str = ""
    coco_url: str | None = None

    def record(self, place: str) -> Record:
        coco_id = coco_id_in(self.file_name) or coco_id_at(self.coco_url or "")
        return Record(image_id(self.id), clean_name(self.file_name), coco_id=coco_id, place=place)


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    caption: str
    is_precanned: bool = False
    is_rejected: bool = False


def read_coco(file: CaptionFile) -> Iterator[Record]:
    files = {}
    for place, image in read_list(file.path, file.encoding, "images", CocoImage):
        files[image_id(image.id)] = clean_name(image.file_name)
        yield image.record(place)
    for place, annotation in read_list(file.path, file.encoding, "annotations", _Annotation):
        owner = image_id(annotation.image_id)
        if owner not in files:
            raise InputError(f"{place}: image_id {annotation.image_id} is not among the images")
        if annotation.is_precanned or annotation.is_rejected:
            file.account.read["captions"] += 1
            file.account.skipped["rejected_captions"] += 1
        else:
            yield Record(owner, files[owner], [annotation.caption], place=place)
