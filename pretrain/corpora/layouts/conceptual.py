"""The TSVs of Conceptual Captions (caption, URL, perhaps labels) and CC12M (URL, caption): no header."""

from collections.abc import Iterator

from pretrain.common.errors import InputError
from pretrain.corpora.delimited import read_headless
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record


def is_row(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(URL.match, cells[:2]))


def read_conceptual(file: CaptionFile) -> Iterator[Record]:
    for row, (line, cells) in enumerate(read_headless(file.path, file.encoding, is_row)):
        place = f"{file.path}: line {line}"
        if cells:
            # CC12M's order is tried first, as its raw alt-text may itself be a URL.
            url, caption = cells[:2] if URL.match(cells[0]) else cells[1::-1]
            yield file.record_of_url(place, url, row, [caption])
        elif "{row" in file.image_name:
            raise InputError(f"{place}: is not a caption and a URL, so the rows' numbers are in doubt")
        else:
            file.account.skip("bad_lines", f"{place}: is not a caption and a URL")
