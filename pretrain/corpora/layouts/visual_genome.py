"""Visual Genome's region descriptions. Versions 1.0 to 1.4 differ in what they call the image's id."""

import logging
from collections.abc import Iterator

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from pretrain.common.errors import InputError
from pretrain.corpora.image_data import read_image_data
from pretrain.corpora.json_stream import read_list
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.records import Record

log = logging.getLogger(__name__)


class _Region(BaseModel):
    phrase: str


class _Image(BaseModel):
    id: int = Field(validation_alias=AliasChoices("image_id", "id", AliasPath("regions", 0, "image_id")))
    regions: list[_Region]


def read_visual_genome(file: CaptionFile) -> Iterator[Record]:
    image_data = file.companion or file.path.with_name("image_data.json")
    coco_ids = None
    if image_data.exists():
        coco_ids = {key: image.coco_id for key, image in read_image_data(image_data, file.encoding).items()}
    else:
        log.warning(
            "%s is missing, so COCO ids stay unknown, and --data.exclude will not find COCO's evaluation"
            " images in these shards; put it there, or add it to --captions",
            image_data,
        )
    for place, image in read_list(file.path, file.encoding, "", _Image):
        if coco_ids is not None and image.id not in coco_ids:
            raise InputError(f"{place}: image {image.id} is not in {image_data}")
        captions = [region.phrase for region in image.regions]
        yield Record(str(image.id), f"{image.id}.jpg", captions, (coco_ids or {}).get(image.id), place=place)
