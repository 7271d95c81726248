"""What img2dataset leaves behind: webdataset tars, and a JSON note on each download."""

import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.corpora.records import IMAGE_SUFFIXES
from pretrain.errors import InputError
from pretrain.files import reading

MAX_NOTE_BYTES = 2**22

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
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


@dataclass
class Note:
    url: str = ""
    caption: str | None = None
    original_size: tuple[int, int] | None = None
    orientation: int = 1
    """Re-encoding drops the EXIF tag without turning the picture."""


class TarSample(NamedTuple):
    name: str
    offset: int
    length: int
    note: Note


def _json_object(content: Any) -> dict[str, Any]:
    """Any program may have put a JSON file beside an image, so one of another shape is no fault."""
    try:
        value = json.loads(content)
    except (ValueError, TypeError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def read_note(content: bytes) -> Note:
    about = _json_object(content)
    url, caption = about.get("url"), about.get("caption")
    size: Any = (about.get("original_width"), about.get("original_height"))
    return Note(
        url.strip() if isinstance(url, str) else "",
        caption if isinstance(caption, str) else None,
        size if all(isinstance(side, int) and 0 < side < 2**31 for side in size) else None,
        _ORIENTATIONS.get(str(_json_object(about.get("exif")).get("Image Orientation")), 1),
    )


def failed_downloads(tar: Path) -> int:
    """They leave no trace in the tar, only in the statistics beside it."""
    path = tar.with_name(f"{tar.stem}_stats.json")
    with reading(path):
        stats = _json_object(path.read_bytes()) if path.is_file() else {}
    count, successes = stats.get("count"), stats.get("successes")
    return count - successes if isinstance(count, int) and isinstance(successes, int) else 0


def read_tar(path: Path, encoding: str | None) -> tuple[list[TarSample], int | None]:
    """Where each whole sample's image lies, and the byte at which the tar breaks off, if it does.

    Captions are read only if given their `encoding`. Nothing is extracted: a name only ever serves as an id.
    """
    groups: list[dict[str, tarfile.TarInfo]] = []
    with reading(path), path.open("rb") as file:
        if file.read(8).startswith(_COMPRESSED):
            raise InputError(f"{path}: is compressed, and cannot be read by offset; decompress it first")
        file.seek(0)
        end, latest = 0, dict[str, dict[str, tarfile.TarInfo]]()
        for member, end in _members(file, path.stat().st_size):  # noqa: B007
            # Cut at the last dot, unlike webdataset, so that an id may hold others.
            key, _, suffix = member.name.rpartition(".")
            kind = "image" if f".{suffix.lower()}" in IMAGE_SUFFIXES else suffix.lower()
            if member.isreg() and not member.issparse() and not key.rpartition("/")[2].startswith("."):
                if key not in latest or kind in latest[key]:
                    groups.append({})
                    latest[key] = groups[-1]
                latest[key][kind] = member
        file.seek(end)
        is_whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
        if not is_whole and groups and (len(groups) == 1 or groups[-1].keys() < groups[0].keys()):
            groups.pop()  # its caption or its note may be in the part that was lost
        samples = [_sample(path, file, group, encoding) for group in groups if "image" in group]
    return samples, None if is_whole else end


def _members(file: Any, size: int) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each member that is there in full, with the offset of the next."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            while (member := tar.next()) and 0 <= member.size <= size - member.offset_data:
                yield member, tar.offset
    except tarfile.TarError:
        return


def _sample(path: Path, file: Any, group: dict[str, tarfile.TarInfo], encoding: str | None) -> TarSample:
    def content(kind: str) -> bytes:
        if group[kind].size > MAX_NOTE_BYTES:
            raise InputError(f"{path}: {group[kind].name} is larger than {MAX_NOTE_BYTES:,} bytes")
        file.seek(group[kind].offset_data)
        return file.read(group[kind].size)

    note = read_note(content("json")) if "json" in group else Note()
    if encoding and "txt" in group:
        try:
            note.caption = content("txt").decode(encoding).removeprefix("\ufeff").strip()
        except UnicodeError as error:
            raise InputError(
                f"{path}: {group['txt'].name} is not {encoding.upper()}; name its encoding with --encoding"
            ) from error
    image = group["image"]
    return TarSample(image.name.removeprefix("./"), image.offset_data, image.size, note)
