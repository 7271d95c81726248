"""The `name.jpg#0<TAB>caption` lines of Flickr8k and Flickr30k."""

import re
from collections.abc import Iterator

from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.corpora.tables import read_headless

_NUMBERED_NAME = re.compile(r"([^\t]+)#\d+")


def is_row(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(_NUMBERED_NAME.fullmatch(cells[0]))


def read_flickr(file: CaptionFile) -> Iterator[Record]:
    for line, cells in read_headless(file.path, file.encoding, is_row):
        place = f"{file.path}: line {line}"
        if cells:
            name = cells[0].rpartition("#")[0]
            yield Record(image_id(name), name, [cells[1]], coco_id_in(name), place=place)
        else:
            file.account.skip("bad_lines", f"{place}: is not name.jpg#0 and a caption")
