"""Visual Genome's `image_data.json`: each image's size, and which of them are COCO's."""

from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, PositiveInt

from pretrain.corpora.text import read_list


class ImageData(BaseModel):
    id: int = Field(validation_alias=AliasChoices("image_id", "id"))  # `id` up to version 1.1
    coco_id: int | None = None
    width: PositiveInt | None = None
    height: PositiveInt | None = None


def read_image_data(path: Path, encoding: str = "utf-8") -> dict[int, ImageData]:
    return {image.id: image for _, image in read_list(path, encoding, "", ImageData)}
