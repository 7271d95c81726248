"""One npz file per image, as MCAN and bottom-up-attention.pytorch write them."""

import io

import numpy as np
from numpy.lib.npyio import NpzFile

from pretrain.common.errors import InputError
from pretrain.regions.imported import FeatureRow

MAX_UNPACKED_BYTES = 2**28

# Only these members are opened, and never as pickles, which is what the `info` member is.
_MEMBERS = {
    "features": ("x", "features", "feat"),
    "boxes": ("bbox", "boxes"),
    "width": ("image_w", "img_w", "image_width"),
    "height": ("image_h", "img_h", "image_height"),
    "distributions": ("cls_prob",),
}


def read_npz(content: bytes, place: str) -> FeatureRow:
    arrays = _arrays(content, place)
    for role, names in _MEMBERS.items():
        if role not in arrays and role != "distributions":
            raise InputError(f"{place}: has no {role} (under {' or '.join(names)})")
    boxes = arrays["boxes"]
    if boxes.ndim != 2 or 4 not in boxes.shape or not boxes.size:
        raise InputError(f"{place}: its boxes have the shape {boxes.shape}, not (regions, 4)")
    boxes = boxes if boxes.shape[1] == 4 else boxes.T

    def by_region(role: str) -> np.ndarray:
        shape = arrays[role].shape
        if len(shape) != 2 or not all(shape) or len(boxes) not in shape:
            raise InputError(f"{place}: its {role} have the shape {shape}, for {len(boxes)} boxes")
        if shape[0] == shape[1] > 1:
            raise InputError(f"{place}: its {role} are square, so it is unclear which axis is the regions'")
        return arrays[role] if shape[0] == len(boxes) else arrays[role].T

    def side(role: str) -> int:
        if arrays[role].size != 1 or not 1 <= arrays[role].item() < 2**31:
            raise InputError(f"{place}: its {role} is not one positive number")
        return int(arrays[role].item())

    distributions = by_region("distributions") if "distributions" in arrays else None
    return FeatureRow(place, side("width"), side("height"), boxes, by_region("features"), distributions)


def _arrays(content: bytes, place: str) -> dict[str, np.ndarray]:
    try:
        with NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
            if (
                archive.zip
                and sum(member.file_size for member in archive.zip.infolist()) > MAX_UNPACKED_BYTES
            ):
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes")
            return {
                role: np.asarray(archive[found[0]], np.float32)
                for role, names in _MEMBERS.items()
                if (found := [name for name in names if name in archive.files])
            }
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise InputError(f"{place}: is not a readable npz file: {error}") from error
