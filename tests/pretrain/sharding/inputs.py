"""Files like those that users bring to `vil-pretrain shard`, and a plain view of what it made of them."""

import base64
import io
import json
import tarfile

import numpy as np
import pytest
from huggingface_hub.constants import HF_HUB_OFFLINE
from PIL import Image

from pretrain.common.hub import is_cached
from pretrain.shards.reader import Shards

GRID = ["--extractor", "grid", "--image_size", 32]
needs_grid_weights = pytest.mark.skipif(
    HF_HUB_OFFLINE and not is_cached("timm/resnet18.a1_in1k", "model.safetensors"),
    reason="offline, and the grid extractor's weights are not cached",
)

RNG = np.random.default_rng(0)
BOXES = RNG.uniform(0, 300, (3, 4)).astype("<f4")
FEATURES = RNG.uniform(size=(3, 10)).astype("<f4")
DISTRIBUTIONS = RNG.dirichlet(np.ones(30), 3).astype("<f4")
LABELS = np.array([0, 7, 28], "<i8")


def row(name, columns=6, features=FEATURES):
    def encoded(array):
        return base64.b64encode(array.tobytes()).decode()

    tail = ["3", encoded(BOXES), encoded(features)]
    if columns < 10:
        fields = [str(name), "640", "480", *tail, encoded(DISTRIBUTIONS)]
    else:
        labelled = [encoded(LABELS), encoded(np.full(3, 0.5, "<f4"))]
        fields = [str(name), "480", "640", *labelled, *labelled, *tail, *[encoded(DISTRIBUTIONS)] * 3]
    return "\t".join(fields[:columns])


def write_npz(path, **arrays):
    arrays = {"x": FEATURES, "bbox": BOXES, "image_w": 640, "image_h": 480} | arrays
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def jpeg(size=(50, 40), colour="red", padded_to=None):
    image = Image.new("RGB", size, colour)
    if padded_to:
        image, inner = Image.new("RGB", (padded_to, padded_to), "white"), image
        image.paste(inner, [(padded_to - side) // 2 for side in size])
    image.save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(_as_bytes(content))
    return folder


def write_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(_as_bytes(content))
            tar.addfile(member, io.BytesIO(_as_bytes(content)))
    return path


def _as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def stored(folder):
    """Each image's record, with its captions, and its regions; by id, in stored order."""
    shards = Shards([folder])
    records = list(shards.records())
    for number in range(shards.caption_count):
        records[shards.images_of([number])[0]].captions.append(shards.graph(number)["text"])
    assert len({record.id for record in records}) == len(records)
    return {record.id: (record, shards.regions(number)) for number, record in enumerate(records)}


def captions_by_width(folder):
    """Tests give each photograph a width of its own, which shows whose captions it got."""
    return {int(regions.image_size[0]): record.captions for record, regions in stored(folder).values()}


def file_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
