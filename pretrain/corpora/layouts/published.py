"""Readers for the caption files of public corpora: COCO, Karpathy, CC, SBU, Visual Genome and Flickr."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt

from pretrain.common.errors import InputError
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record, clean_name, coco_id_at, coco_id_in, image_id, without_secrets
from pretrain.corpora.splits import split_of_cell
from pretrain.corpora.tables import read_headless
from pretrain.corpora.text import read_lines, read_list


@dataclass(slots=True)
class CocoImage:
    """An entry of a COCO file's `images`."""

    id: int | str
    file_name: str = ""
    coco_url: str | None = None

    def record(self, place: str) -> Record:
        coco_id = coco_id_in(self.file_name) or coco_id_at(self.coco_url or "")
        return Record(
            image_id(self.id), clean_name(without_secrets(self.file_name)), [], coco_id, place=place
        )


@dataclass(slots=True)
class _Annotation:
    image_id: int | str
    caption: str
    is_precanned: bool = False
    is_rejected: bool = False


def read_coco(file: CaptionFile) -> Iterator[Record]:
    files = {}
    for place, image in read_list(file.path, file.encoding, "images", CocoImage):
        record = image.record(place)
        files[record.id] = record.file
        yield record
    for place, annotation in read_list(file.path, file.encoding, "annotations", _Annotation):
        owner = image_id(annotation.image_id)
        if owner not in files:
            raise InputError(f"{place}: image_id {annotation.image_id} is not among the images")
        if annotation.is_precanned or annotation.is_rejected:
            file.stats.read["captions"] += 1
            file.stats.skipped["rejected_captions"] += 1
        else:
            yield Record(owner, files[owner], [annotation.caption], place=place)


@dataclass(slots=True)
class _Sentence:
    raw: str


@dataclass(slots=True)
class _KarpathyImage:
    filename: str
    split: str
    sentences: list[_Sentence]
    filepath: str = ""
    cocoid: int | None = None


def read_karpathy(file: CaptionFile) -> Iterator[Record]:
    for place, image in read_list(file.path, file.encoding, "images", _KarpathyImage):
        coco_id = image.cocoid or coco_id_in(image.filename)
        name = f"{image.filepath}/{image.filename}" if image.filepath else image.filename
        captions = [sentence.raw for sentence in image.sentences]
        identifier, split = image_id(coco_id or image.filename), split_of_cell("split", image.split)
        yield Record(identifier, clean_name(name), captions, coco_id, place=place, split=split)


def is_conceptual_row(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(URL.match, cells[:2]))


def read_conceptual(file: CaptionFile) -> Iterator[Record]:
    for row, (line, cells) in enumerate(read_headless(file.path, file.encoding, is_conceptual_row)):
        place = f"{file.path}: line {line}"
        if cells:
            # CC12M's order is tried first, as its raw alt-text may itself be a URL.
            url, caption = cells[:2] if URL.match(cells[0]) else cells[1::-1]
            yield file.record(place, url, row, [caption])
        elif "{row" in file.image_name:
            raise InputError(f"{place}: is not a caption and a URL, so the rows' numbers are in doubt")
        else:
            file.stats.skip("bad_lines", f"{place}: is not a caption and a URL")


def urls_beside(captions: Path) -> Path | None:
    """The `..._urls.txt` beside a `..._captions.txt`, if there is one."""
    before, word, after = captions.name.rpartition("captions")
    urls = captions.with_name(f"{before}urls{after}")
    return urls if word and urls.is_file() else None


def read_sbu_json(file: CaptionFile) -> Iterator[Record]:
    urls, captions = (read_list(file.path, file.encoding, key, str) for key in ("image_urls", "captions"))
    return _paired(file, urls, captions)


def read_sbu_lines(file: CaptionFile) -> Iterator[Record]:
    def lines(path: Path) -> Iterator[tuple[str, str]]:
        return ((f"{path}: line {n}", line) for n, line in enumerate(read_lines(path, file.encoding), 1))

    if not (urls := file.companion or urls_beside(file.path)):
        raise InputError(f"{file.path}: needs its list of URLs; add that file to --captions")
    return _paired(file, lines(urls), lines(file.path))


def _paired(
    file: CaptionFile, urls: Iterable[tuple[str, str]], captions: Iterable[tuple[str, str]]
) -> Iterator[Record]:
    for row, ((url_place, url), (place, caption)) in enumerate(
        zip_longest(urls, captions, fillvalue=("", ""))
    ):
        url, caption = url.strip(), caption.strip()
        if place and URL.match(url):
            yield file.record(place, url, row, [caption])
        elif url or caption:
            lacking = "URL" if place else "caption"
            raise InputError(f"{place or url_place}: has no {lacking}, so the two lists are not aligned")


class ImageData(BaseModel):
    """An entry of Visual Genome's `image_data.json`."""

    id: int = Field(validation_alias=AliasChoices("image_id", "id"))  # `id` up to version 1.1
    coco_id: int | None = None
    width: PositiveInt | None = None
    height: PositiveInt | None = None


def read_image_data(path: Path, encoding: str = "utf-8") -> dict[int, ImageData]:
    return {image.id: image for _, image in read_list(path, encoding, "", ImageData)}


class _Region(BaseModel):
    phrase: str


class _GenomeImage(BaseModel):
    id: int = Field(validation_alias=AliasChoices("image_id", "id", AliasPath("regions", 0, "image_id")))
    regions: list[_Region]


def read_visual_genome(file: CaptionFile) -> Iterator[Record]:
    if not (path := file.companion or file.path.with_name("image_data.json")).exists():
        raise InputError(
            f"{path}: is missing, and without its COCO ids data.exclude cannot find COCO's evaluation images"
            " in Visual Genome; put it there, or add it to --captions"
        )
    images = read_image_data(path, file.encoding)
    for place, image in read_list(file.path, file.encoding, "", _GenomeImage):
        if image.id not in images:
            raise InputError(f"{place}: image {image.id} is not in {path}")
        captions = [region.phrase for region in image.regions]
        yield Record(str(image.id), f"{image.id}.jpg", captions, images[image.id].coco_id, place=place)


_NUMBERED_NAME = re.compile(r"([^\t]+)#\d+")


def is_flickr_row(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(_NUMBERED_NAME.fullmatch(cells[0]))


def read_flickr(file: CaptionFile) -> Iterator[Record]:
    for line, cells in read_headless(file.path, file.encoding, is_flickr_row):
        place = f"{file.path}: line {line}"
        if cells:
            yield Record.named(cells[0].rpartition("#")[0], [cells[1]], place)
        else:
            file.stats.skip("bad_lines", f"{place}: is not name.jpg#0 and a caption")
