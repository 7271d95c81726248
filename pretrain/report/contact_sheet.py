"""The results of a search as one picture: a row of photographs after another, the best first."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from pretrain.common.files import published, writing
from pretrain.corpora.records import Record
from pretrain.regions.drawing import drawable, font_of_size
from pretrain.report.samples import found_photographs
from pretrain.sharding.photographs import ImageFolder

_COLUMNS, _SIDE, _MARGIN, _LINE = 5, 256, 8, 28
_NAME_SHOWN = 20


def draw_contact_sheet(path: Path, sentence: str, hits: Sequence[tuple[Record, float]], folder: Path) -> None:
    """A photograph that `folder` lacks is a grey square."""
    width, height = _SIDE + _MARGIN, _SIDE + _LINE + _MARGIN
    size = _COLUMNS * width + _MARGIN, math.ceil(len(hits) / _COLUMNS) * height + _LINE + _MARGIN
    sheet = Image.new("RGB", size, "white")
    canvas, font = ImageDraw.Draw(sheet), font_of_size(14)
    canvas.text((_MARGIN, _MARGIN), drawable(" ".join(sentence.split())[:200]), "black", font_of_size(18))
    found = found_photographs((record for record, _ in hits), ImageFolder(folder, any_name=True))
    tiles = {place: ImageOps.pad(photograph, (_SIDE, _SIDE), color="white") for place, _, photograph in found}
    for place, (hit, match) in enumerate(hits):
        left, top = place % _COLUMNS * width + _MARGIN, place // _COLUMNS * height + _LINE + _MARGIN
        sheet.paste(tiles.get(place, "lightgrey"), (left, top, left + _SIDE, top + _SIDE))
        name = hit.name if len(hit.name) <= _NAME_SHOWN else f"...{hit.name[-_NAME_SHOWN:]}"
        canvas.text((left, top + _SIDE + 4), drawable(f"{match:.1%}  {name}"), "black", font)
    with writing(path), published(path) as draft:
        sheet.save(draft, Image.registered_extensions()[path.suffix.lower()])
