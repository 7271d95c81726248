"""The TSVs of Conceptual Captions (caption, URL, perhaps labels) and CC12M (URL, caption): no header."""

from collections.abc import Iterator

from pretrain.corpora.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record
from pretrain.errors import InputError


def url_and_caption(line: str) -> tuple[str, str] | None:
    first, tab, rest = line.partition("\t")
    second = rest.partition("\t")[0].strip()
    # CC12M comes first: its raw alt-text may itself be a URL.
    if tab and URL.match(first.strip()):
        return first.strip(), rest.strip()
    return (second, first.strip()) if URL.match(second) else None


def read_conceptual(file: CaptionFile) -> Iterator[Record]:
    for row, (place, line) in enumerate(file.lines()):
        if pair := url_and_caption(line):
            yield file.record_of_url(place, pair[0], row, pair[1])
        elif "{row" in file.image_name:
            raise InputError(f"{place}: is not a caption and a URL, so the rows' numbers are in doubt")
        else:
            file.account.skip("bad_lines", f"{place}: is not a caption and a URL with a tab between")
