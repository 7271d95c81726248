"""Samples as img2dataset leaves them, in tars or in folders: an image, with text and JSON sidecar files."""

import json
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pretrain.common.errors import InputError
from pretrain.common.files import reading
from pretrain.corpora.records import IMAGE_SUFFIXES, without_secrets
from pretrain.corpora.splits import split_name

T = TypeVar("T")

MAX_SIDECAR_BYTES = 2**22
_CAPTION_SUFFIXES = (".txt", ".text", ".caption")
SIDECAR_SUFFIXES = (".json", *_CAPTION_SUFFIXES)
_IMAGE = "image"

# EXIF's values 2 to 8, as the exifread package spells them.
_ORIENTATIONS = {
    "Mirrored horizontal": 2,
    "Rotated 180": 3,
    "Mirrored vertical": 4,
    "Mirrored horizontal then rotated 90 CCW": 5,
    "Rotated 90 CW": 6,
    "Mirrored horizontal then rotated 90 CW": 7,
    "Rotated 90 CCW": 8,
}
_YOLO_LABELS = re.compile(r"\d+(?:\s+-?\d[\d.e-]*){4,}")  # also kept in a .txt beside each image
_WRAPPED = re.compile(r"(?<![.!?\s]) *\r?\n(?=[a-z])")
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class Sidecar(NamedTuple):
    """What the sidecar files beside an image say about it."""

    url: str
    captions: list[str]
    changes: tuple[tuple[int, int] | None, int]
    """The original size, and the EXIF orientation, which re-encoding drops without turning the image."""
    split: str


Sample = tuple[str, int, int, Sidecar]
"""An image's name, its offset and length in a tar, and what its sidecars say."""


class TarContent(NamedTuple):
    """The samples that a scan finds in one tar."""

    samples: list[Sample]
    broken_at: int | None
    """The byte at which the tar breaks off, if it does."""
    suffixes: list[str]
    other_files: int
    """How many members are neither an image nor a sidecar."""


def _json_object(content: Any) -> dict[str, Any]:
    """Parse an object, or give an empty one: any program may have put other JSON beside an image."""
    try:
        value = json.loads(content)
    except (ValueError, TypeError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def sidecar_of(about: Mapping[str, Any]) -> Sidecar:
    url, caption = about.get("url"), about.get("caption", about.get("captions"))
    size: Any = (about.get("original_width"), about.get("original_height"))
    is_size = all(isinstance(side, int) and 0 < side < 2**31 for side in size)
    orientation = _ORIENTATIONS.get(str(_json_object(about.get("exif")).get("Image Orientation")), 1)
    texts = [text for text in (caption if isinstance(caption, list) else [caption]) if isinstance(text, str)]
    url, split = (value.strip() if isinstance(value, str) else "" for value in (url, about.get("split")))
    return Sidecar(without_secrets(url), texts, (size if is_size else None, orientation), split_name(split))


def failed_downloads(path: Path) -> int:
    """Count the failed downloads, which leave no trace in a tar but in the `_stats.json` beside it."""
    with reading(path):
        stats = _json_object(path.read_bytes()) if path.is_file() else {}
    count, successes = stats.get("count"), stats.get("successes")
    return count - successes if isinstance(count, int) and isinstance(successes, int) else 0


def samples_among(
    files: Iterable[tuple[str, T]], other_images: Container[str] = ()
) -> list[tuple[T, dict[str, T]]]:
    """Group named files into images and their sidecars, which are keyed by suffixes such as `.txt`.

    `other_images` are the files that are images though their suffix does not say so.
    """
    groups: list[tuple[str, dict[str, T]]] = []
    latest: dict[str, dict[str, T]] = {}
    for name, file in files:
        # Cut at the last dot, unlike webdataset, so that an id may hold others.
        key, suffix = posixpath.splitext(name)
        kind = _IMAGE if suffix.lower() in IMAGE_SUFFIXES or name in other_images else suffix.lower()
        if key not in latest or kind in latest[key]:
            groups.append((key, {}))
            latest[key] = groups[-1][1]
        latest[key][kind] = file
    # What that leaves over, as `0.output.txt`, goes with the only image before its first dot, `0.input.jpg`.
    images = defaultdict(list)
    for key, group in groups:
        if _IMAGE in group:
            images[_before_first_dot(key)].append(group)
    for key, group in groups:
        if _IMAGE not in group and len(owners := images[start := _before_first_dot(key)]) == 1:
            owners[0] |= {f"-{key.removeprefix(start)}{kind}": file for kind, file in group.items()}
    return [
        (group[_IMAGE], {kind: file for kind, file in group.items() if kind.endswith(SIDECAR_SUFFIXES)})
        for _, group in groups
        if _IMAGE in group
    ]


def _before_first_dot(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.partition(".")[0]


def read_sidecar(
    files: Mapping[str, T], read: Callable[[T], tuple[str, bytes]], encoding: str | None
) -> Sidecar:
    """Read the files that go with an image. `read` gives one's place and bytes; captions need `encoding`."""
    sidecars = (_json_object(read(file)[1]) for kind, file in files.items() if kind.endswith(".json"))
    sidecar, texts = sidecar_of(next(sidecars, {})), {}
    for kind, file in files.items():
        if encoding and kind.endswith(_CAPTION_SUFFIXES):
            place, content = read(file)
            if len(content) >= MAX_SIDECAR_BYTES:
                raise InputError(
                    f"{place}: is too large for one image's captions: {MAX_SIDECAR_BYTES:,} bytes"
                )
            try:
                texts[kind] = content.decode(encoding).removeprefix("\ufeff").strip()
            except UnicodeError as error:
                raise InputError(f"{place} is not {encoding.upper()}; name its --encoding") from error
    texts = {kind: text for kind, text in texts.items() if not _YOLO_LABELS.fullmatch(text)}
    own = [texts[kind] for kind in _CAPTION_SUFFIXES if kind in texts] or list(texts.values())
    if not sidecar.url:  # a download has one caption, which may hold line breaks
        own = [line for text in own for line in ([text] if text in sidecar.captions else _captions_in(text))]
    return sidecar._replace(captions=own or sidecar.captions)


def _captions_in(text: str) -> list[str]:
    """Split a text into a caption a line. A sentence that starts with a capital may wrap in lower case."""
    text = _WRAPPED.sub(" ", text) if text[:1].isupper() else text
    return [line.strip() for line in re.split(r"[\r\n]+", text) if line.strip()] or [""]


def read_tar(path: Path, encoding: str | None) -> TarContent:
    """List a tar's whole samples.

    Captions are read only if given their `encoding`. Nothing is extracted: a name only ever serves as an id.
    """

    def read(member: tarfile.TarInfo) -> tuple[str, bytes]:
        if member.size > MAX_SIDECAR_BYTES:
            raise InputError(f"{path}: {member.name} is larger than {MAX_SIDECAR_BYTES:,} bytes")
        file.seek(member.offset_data)
        return f"{path}: {member.name}", file.read(member.size)

    with reading(path), path.open("rb") as file:
        if file.read(8).startswith(_COMPRESSED):
            raise InputError(f"{path}: is compressed, and cannot be read by offset; decompress it first")
        file.seek(0)
        size, end, members = path.stat().st_size, 0, []
        with suppress(tarfile.TarError), tarfile.open(fileobj=file, mode="r:") as tar:
            while (member := tar.next()) and 0 <= member.size <= size - member.offset_data:
                end = tar.offset
                if member.isreg() and not member.issparse() and not Path(member.name).name.startswith("."):
                    members.append((member.name, member))
        groups = samples_among(members)
        file.seek(end)
        is_whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
        if not is_whole and groups and (len(groups) == 1 or groups[-1][1].keys() < groups[0][1].keys()):
            groups.pop()  # a sidecar may be in the part that was lost
        samples = [
            (image.name.removeprefix("./"), image.offset_data, image.size, read_sidecar(rest, read, encoding))
            for image, rest in groups
        ]
    others = len(members) - sum(1 + len(rest) for _, rest in groups) if is_whole else 0
    suffixes = sorted({Path(name).suffix for name, _ in members})
    return TarContent(samples, None if is_whole else end, suffixes, others)
