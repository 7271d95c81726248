"""A JSON object whose keys name images, and whose values are a caption or a list of captions."""

from collections.abc import Iterator

import ijson  # type: ignore[import-untyped]

from pretrain.corpora.json_stream import json_events
from pretrain.corpora.layouts.caption_file import URL, CaptionFile
from pretrain.corpora.records import Record
from pretrain.corpora.rows import Row


def read_json_object(file: CaptionFile) -> Iterator[Record]:
    with json_events(file.path, file.encoding) as events:
        for number, (name, value) in enumerate(ijson.kvitems(events, "")):
            row = Row(f"{file.path}: {name}", {"its caption": value}, {"caption": ["its caption"]})
            if URL.match(name):
                yield file.record_of_url(row.place, name, number, row.texts("caption"))
            else:
                yield Record.named(name.strip(), row.texts("caption"), row.place)
