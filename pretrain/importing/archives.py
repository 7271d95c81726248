"""The files of a release, from a folder or a tar that is never extracted, and Paddle's parameter files."""

import lzma
import math
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.files import reading

MAX_BYTES = 10 * 2**30  # the large model with its optimizer's state has 6.3 GiB
MAX_FILES = 100_000


def read_release(source: Path, is_wanted: Callable[[str], object]) -> dict[Path, bytes]:
    """Read every visible file. Its content is left empty unless its last name `is_wanted`."""
    files, total = {}, 0
    try:
        with reading(source):
            for count, (name, size, read) in enumerate(_members(source)):
                if (total := total + size) > MAX_BYTES or count >= MAX_FILES:
                    raise InputError(
                        f"{source}: holds more than {MAX_BYTES >> 30} GiB or {MAX_FILES:,} files"
                    )
                if not name.name.startswith("."):
                    files[name] = read() if is_wanted(name.name) else b""
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{source}: is cut short, damaged or no tar archive; download it again") from error
    return files


def _members(source: Path) -> Iterator[tuple[Path, int, Callable[[], bytes]]]:
    """Each file's name and size, and a function that reads it."""
    if source.is_dir():
        for depth in ("*", "*/*", "*/*/*"):
            for path in filter(Path.is_file, source.glob(depth)):
                yield path.relative_to(source), path.stat().st_size, path.read_bytes
        return
    with tarfile.open(source) as tar:
        for member in tar:
            if member.isreg() and (file := tar.extractfile(member)):
                yield Path(member.name), member.size, file.read
        # tarfile stops in silence at a damaged header, and gzip checks its CRC only at the very end.
        if len(ending := tar.fileobj.read(2**24)) < tarfile.BLOCKSIZE or any(ending):
            raise tarfile.ReadError


_VARINT = rb"[\x80-\xff]{0,8}[\x01-\x7f]"
# Two versions and a count of sequence levels, all 0; the message's length; a float type; each dimension.
_HEADER = re.compile(rb"\0{16}.\0{3}\x08([\x04-\x06])((?:\x10%s){1,4})" % _VARINT, re.DOTALL)
_MESSAGE_START = 20
_DTYPES: dict[bytes, np.dtype] = {
    b"\x04": np.dtype("<f2"),
    b"\x05": np.dtype("<f4"),
    b"\x06": np.dtype("<f8"),
}


def read_parameter(content: bytes, place: str) -> np.ndarray:
    """Decode a parameter file of Paddle's, as a read-only view of `content`."""
    start = _MESSAGE_START + int.from_bytes(content[16:_MESSAGE_START], "little")
    if not (header := _HEADER.fullmatch(content, 0, start)):
        raise InputError(f"{place}: is not a file of Paddle's with floating-point weights")
    sizes = re.findall(rb"\x10(%s)" % _VARINT, header[2])
    shape = [sum((byte & 0x7F) << 7 * n for n, byte in enumerate(size)) for size in sizes]
    length = start + _DTYPES[header[1]].itemsize * math.prod(shape)
    if len(content) != length:
        raise InputError(f"{place}: has {len(content):,} bytes, but its shape {shape} takes {length:,}")
    return np.frombuffer(content, _DTYPES[header[1]], offset=start).reshape(shape)
