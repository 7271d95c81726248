"""Pictures for people to look at: samples with their boxes and captions, and the results of a search."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import cycle, islice
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, make_folder, writing
from pretrain.corpora.records import Record
from pretrain.regions.images import Outline, draw_outlines, drawable, font_of_size
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.sharding.images import ImageFiles, ImageFolder, decode_item, listed_items
from pretrain.sharding.joining import items_of
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import digest_of
from pretrain.shards.reader import Shards

_LONG_SIDE, _NARROWEST = 900, 600
_COLOURS = ("yellow", "cyan", "lime", "orange", "violet", "tomato", "white", "deepskyblue")
_CAPTIONS_SHOWN = 5
_FONT_SIZE, _MARGIN = 16, 8
_COLUMNS, _SIDE, _LINE = 5, 256, 28  # of a contact sheet
_NAME_SHOWN = 20


def save_picture(image: Image.Image, path: Path) -> None:
    with writing(path), atomic_write(path) as temporary:
        image.save(temporary, Image.registered_extensions()[path.suffix.lower()])


def draw_samples(shards: Shards, source: ImageFiles, folder: Path, count: int) -> list[Path]:
    """Draw the first samples whose images `source` has. Shards are shuffled, so that is a fair choice."""
    paths = []
    for image, record, photograph in islice(photographs_of(shards, source), count):
        graphs = shards.graphs_of(shards.captions_of([image])[0][:_CAPTIONS_SHOWN])
        picture = _with_regions(photograph, shards.regions(image), shards.extractor)
        make_folder(folder)
        paths.append(path := folder / f"sample-{image:06d}.png")
        save_picture(_with_text(picture, [record.name, *(graph["text"] for graph in graphs)]), path)
    if not paths:
        raise InputError(f"{source}: holds none of the photographs of {shards}")
    return paths


def found_photographs(
    records: Iterable[Record], source: ImageFiles, *, by_digest: bool = False
) -> Iterator[tuple[int, Record, Image.Image]]:
    """Yield each record whose image `source` has, with its place. `by_digest` checks those in tars."""
    with closing(Plan()) as plan, listed_items(source) as items:
        for item in items:
            plan.add_item(item)
        plan.index_items()
        for place, record in enumerate(records):
            with suppress(InputError):  # an ambiguous or unreadable one gives way to the next
                for item in items_of(plan, record, are_images=True).values():
                    content = item.content()
                    # Every download numbers its keys from 0, so in a tar a name proves nothing.
                    if item.length is None or not by_digest or digest_of(content) == record.digest:
                        yield place, record, decode_item(item, content)
                        break


def photographs_of(shards: Shards, source: ImageFiles) -> Iterator[tuple[int, Record, Image.Image]]:
    return found_photographs(shards.records(), source, by_digest=shards.extractor.name != "imported")


def _with_regions(photograph: Image.Image, regions: Regions, extractor: ExtractorInfo) -> Image.Image:
    scale = _LONG_SIDE / max(regions.image_size)
    width, height = (max(1, round(side * scale)) for side in regions.image_size)
    picture = photograph.resize((width, height), Image.Resampling.BICUBIC)
    labels = (_label(regions, number, extractor) for number in range(len(regions.boxes)))
    outlines = map(Outline, (regions.boxes * scale).tolist(), labels, cycle(_COLOURS))
    draw_outlines(picture, reversed(list(outlines)))  # a detector's surest boxes tend to come first
    return picture


def _label(regions: Regions, number: int, extractor: ExtractorInfo) -> str:
    words = []
    if regions.attribute_ids is not None and extractor.attribute_names:
        words.append(first_synonym(extractor.attribute_names, regions.attribute_ids[number]))
    if regions.class_ids is not None and regions.class_probabilities is not None:
        words.append(first_synonym(extractor.class_names, regions.class_ids[number, 0]))
        words.append(f"{regions.class_probabilities[number, 0]:.0%}")
    return " ".join(words)


def first_synonym(names: list[str], index: int) -> str:
    return " ".join(names[index].partition(",")[0].split()) if index < len(names) else f"#{index}"


def _with_text(picture: Image.Image, paragraphs: list[str]) -> Image.Image:
    width, font = max(picture.width, _NARROWEST), font_of_size(_FONT_SIZE)
    columns = round(1.8 * width / _FONT_SIZE)
    text = "\n".join(textwrap.fill(drawable(paragraph), columns, max_lines=3) for paragraph in paragraphs)
    *_, text_height = ImageDraw.Draw(picture).textbbox((0, 0), text, font)
    sheet = Image.new("RGB", (width, picture.height + round(text_height) + 2 * _MARGIN), "white")
    sheet.paste(picture)
    ImageDraw.Draw(sheet).text((_MARGIN, picture.height + _MARGIN), text, "black", font)
    return sheet


def draw_contact_sheet(path: Path, sentence: str, hits: Sequence[tuple[Record, str]], folder: Path) -> None:
    """Draw the images that a search found, with their scores. One that `folder` lacks is a grey square."""
    width, height = _SIDE + _MARGIN, _SIDE + _LINE + _MARGIN
    size = _COLUMNS * width + _MARGIN, math.ceil(len(hits) / _COLUMNS) * height + _LINE + _MARGIN
    sheet = Image.new("RGB", size, "white")
    canvas, font = ImageDraw.Draw(sheet), font_of_size(14)
    canvas.text((_MARGIN, _MARGIN), drawable(" ".join(sentence.split())[:200]), "black", font_of_size(18))
    found = found_photographs((record for record, _ in hits), ImageFolder(folder, any_name=True))
    tiles = {place: ImageOps.pad(photograph, (_SIDE, _SIDE), color="white") for place, _, photograph in found}
    for place, (hit, score) in enumerate(hits):
        left, top = place % _COLUMNS * width + _MARGIN, place // _COLUMNS * height + _LINE + _MARGIN
        sheet.paste(tiles.get(place, "lightgrey"), (left, top, left + _SIDE, top + _SIDE))
        name = hit.name if len(hit.name) <= _NAME_SHOWN else f"...{hit.name[-_NAME_SHOWN:]}"
        canvas.text((left, top + _SIDE + 4), drawable(f"{score}  {name}"), "black", font)
    save_picture(sheet, path)
