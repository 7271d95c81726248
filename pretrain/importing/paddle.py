"""A parameter file of PaddlePaddle 1: a header, a protobuf message of the type and shape, and the values."""

import math
import re

import numpy as np

from pretrain.common.errors import InputError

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
    """A read-only view of `content`."""
    start = _MESSAGE_START + int.from_bytes(content[16:_MESSAGE_START], "little")
    if not (header := _HEADER.fullmatch(content, 0, start)):
        raise InputError(f"{place}: is not a file of Paddle's with floating-point weights")
    sizes = re.findall(rb"\x10(%s)" % _VARINT, header[2])
    shape = [sum((byte & 0x7F) << 7 * n for n, byte in enumerate(size)) for size in sizes]
    length = start + _DTYPES[header[1]].itemsize * math.prod(shape)
    if len(content) != length:
        raise InputError(f"{place}: has {len(content):,} bytes, but its shape {shape} takes {length:,}")
    return np.frombuffer(content, _DTYPES[header[1]], offset=start).reshape(shape)
