"""The `name.jpg#0<TAB>caption` lines of Flickr8k and Flickr30k."""

import re
from collections.abc import Iterator

from pretrain.corpora.caption_file import CaptionFile
from pretrain.corpora.records import Record, coco_id_in, image_id

LINE = re.compile(r"([^\t]+)#\d+ *\t(.*)")


def read_flickr(file: CaptionFile) -> Iterator[Record]:
    for place, line in file.lines():
        if match := LINE.fullmatch(line):
            name, caption = map(str.strip, match.groups())
            yield Record(image_id(name), name, [caption], coco_id_in(name), place=place)
        else:
            file.account.skip("bad_lines", f"{place}: is not name.jpg#0, a tab and a caption")
