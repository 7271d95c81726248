"""SBU's two forms, each a list of URLs and a list of captions: in one JSON file, or in two text files."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from pretrain.common.errors import InputError
from pretrain.corpora.json_stream import read_list
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record
from pretrain.corpora.text import read_lines


def urls_beside(captions: Path) -> Path | None:
    """`..._urls.txt` for `..._captions.txt`."""
    before, found, after = captions.name.rpartition("captions")
    urls = captions.with_name(f"{before}urls{after}")
    return urls if found and urls.is_file() else None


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
            yield file.record_of_url(place, url, row, [caption])
        elif url or caption:
            lacking = "URL" if place else "caption"
            raise InputError(f"{place or url_place}: has no {lacking}, so the two lists are not aligned")
