"""The `name.jpg#0<TAB>caption` lines of Flickr8k and Flickr30k."""

import re
from collections.abc import Iterator

from pretrain.corpora.delimited import read_headless
from pretrain.corpora.layouts.caption_file import CaptionFile
from pretrain.corpora.records import Record

_NUMBERED_NAME = re.compile(r"([^\t]+)#\d+")


def is_row(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(_NUMBERED_NAME.fullmatch(cells[0]))


def read_flickr(file: CaptionFile) -> Iterator[Record]:
    for line, cells in read_headless(file.path, file.encoding, is_row):
        place = f"{file.path}: line {line}"
        if cells:
            yield Record.named(cells[0].rpartition("#")[0], [cells[1]], place)
        else:
            file.account.skip("bad_lines", f"{place}: is not name.jpg#0 and a caption")
