"""Time DETR's extraction against the plain transformers loop, and measure its storage, memory and recall."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.support.measuring import run_module, spread
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.environment import keep_freed_memory
from pretrain.common.hub import quiet_transformers
from pretrain.corpora.layouts.coco_boxes import WHOLE_IMAGE, read_boxes
from pretrain.corpora.records import IMAGE_SUFFIXES
from pretrain.regions.catalog import build_extractor
from pretrain.shards.catalog import indexes_of
from pretrain.shards.lookup import ImageLookup
from pretrain.shards.reader import Shards

WEIGHTS, REGIONS, GROWTH = "facebook/detr-resnet-50", 36, 10
_COMMON_SIZES = [(640, 480), (640, 427), (480, 640), (640, 480), (500, 375), (427, 640)]  # in COCO
_GROWTH_IMAGE_SIZE = 128

Loop = Callable[[list[Path]], object]


class Seconds(NamedTuple):
    cpu: float
    wall: float


@cache
def _ours(image_size: int) -> Loop:
    keep_freed_memory()
    extractor = build_extractor(
        "detr", {"image_size": image_size, "min_boxes": REGIONS, "max_boxes": REGIONS}
    )
    return lambda paths: list(extractor.extract(paths))


@cache
def _plain(image_size: int) -> Loop:
    """As in transformers' documentation. It only finds boxes, and pools no features."""
    import torch

    transformers, device = quiet_transformers(), "cuda" if torch.cuda.is_available() else "cpu"
    size = {"shortest_edge": image_size, "longest_edge": round(image_size * 1333 / 800)}
    processor = transformers.AutoImageProcessor.from_pretrained(WEIGHTS, size=size)
    network = transformers.DetrForObjectDetection.from_pretrained(WEIGHTS).to(device).eval()

    @torch.no_grad()
    def detect(path: Path) -> object:
        image = Image.open(path).convert("RGB")
        output = network(**processor(image, return_tensors="pt").to(device))
        return processor.post_process_object_detection(output, 0.2, [image.size[::-1]])[0]["boxes"].cpu()

    return lambda paths: list(map(detect, paths))


def _timed(side: Callable[[int], Loop], image_size: int, paths: list[Path]) -> Seconds:
    loop = side(image_size)
    cpu, wall = time.process_time(), time.perf_counter()
    loop(paths)
    return Seconds((time.process_time() - cpu) / len(paths), (time.perf_counter() - wall) / len(paths))


def _device() -> str:
    import torch

    return (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"cpu, {torch.get_num_threads()} threads"
    )


def speed(paths: list[Path], image_size: int, rounds: int) -> dict[str, Any]:
    """The sides take turns on the same images. Each has a process, as ours changes the allocator."""
    context, seconds = multiprocessing.get_context("spawn"), {_ours: list[Seconds](), _plain: list[Seconds]()}
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        device, images = first.submit(_device).result(), cycle(paths)
        on_cpu = device.startswith("cpu")
        for _ in range(1 + rounds):
            some = list(islice(images, 1 if on_cpu else 256))
            for side, process in zip(seconds, (first, second), strict=True):
                seconds[side].append(process.submit(_timed, side, image_size, some).result())
    # The first round warms up. The CPU's clock sees little of other jobs, but nothing of a GPU.
    ours, plain = ([each.cpu if on_cpu else each.wall for each in side[1:]] for side in seconds.values())
    ratios = spread([slow / fast for slow, fast in zip(plain, ours, strict=True)])
    return {
        "speedup_over_plain": ratios["median"],
        "speedup_per_round": ratios,
        "seconds_per_image": spread(ours),
        "plain_seconds_per_image": spread(plain),
        "clock": "cpu" if on_cpu else "wall",
        "rounds": rounds,
        "image_size": image_size,
        "device": device,
    }


def _generate(folder: Path, sizes: list[tuple[int, int]]) -> Path:
    """Smooth noise, whose JPEGs are about as large as photographs'."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number, (width, height) in enumerate(sizes):
        coarse = Image.fromarray(rng.integers(0, 256, (height // 4, width // 4, 3), np.uint8))
        coarse.resize((width, height)).save(folder / f"{number}.jpg", quality=90)
    return folder


def _shard(images: Path, out: Path, image_size: int) -> dict[str, float]:
    flags = [f"--images={images}", f"--out={out}", f"--image_size={image_size}", f"--min_boxes={REGIONS}"]
    return run_module("pretrain", "shard", *flags, f"--max_boxes={REGIONS}")[1]


def storage(scratch: Path) -> dict[str, Any]:
    """The size of the regions' member of a tar, which does not depend on the image's."""
    _shard(_generate(scratch / "few", _COMMON_SIZES), scratch / "few-shards", image_size=64)
    [index] = indexes_of(Shards([scratch / "few-shards"]).sets[0])
    return {"bytes_per_image": round(index["images"]["length"].mean())}


def growth(scratch: Path, images: int) -> dict[str, Any]:
    """The whole command, on small images of many shapes."""
    rng, peaks = np.random.default_rng(0), {}
    for count in (images, GROWTH * images):
        folder = _generate(scratch / str(count), rng.integers(200, 400, (count, 2)).tolist())
        peaks[count] = _shard(folder, scratch / f"{count}-shards", _GROWTH_IMAGE_SIZE)["peak_megabytes"]
    return {
        "peak_megabytes_by_images": peaks,
        "memory_growth": round(peaks[GROWTH * images] / peaks[images], 3),
    }


def recall(scratch: Path, images: Path, true_boxes: Path, image_size: int) -> dict[str, Any]:
    """The share of the true boxes that a region of any class overlaps with an IoU of 0.5."""
    import torch
    from torchvision.ops import box_iou

    _shard(images, scratch / "recall-shards", image_size)
    shards, found = Shards([scratch / "recall-shards"]), list[bool]()
    lookup = ImageLookup(shards.records())
    for record, truth in read_boxes(true_boxes, "utf-8"):
        # An image without annotations comes with the whole of it as its box.
        if (image := lookup.find_all([record.file])[0]) is not None and truth.corners != [WHOLE_IMAGE]:
            regions = shards.regions(image)
            boxes = torch.tensor(regions.boxes / np.tile(regions.image_size, 2))
            found += (box_iou(boxes.new_tensor(truth.corners), boxes).amax(1) >= 0.5).tolist()
    return {"recall": round(sum(found) / len(found), 4), "true_boxes": len(found)}


def main() -> None:
    parser = Parser("python -m benchmarks.extract", __doc__)
    parser.add_argument("--images", type=Path, metavar="DIR", help="by default generated, in COCO's sizes")
    parser.add_argument("--true_boxes", type=Path, metavar="FILE", help="their instances.json, for recall")
    parser.add_argument("--image_size", type=positive_int, default=800)
    parser.add_argument("--rounds", type=positive_int, default=12, help="of 1 image on a CPU, 256 on a GPU")
    parser.add_argument(
        "--growth", type=positive_int, metavar="N", help=f"memory for N and {GROWTH} N images"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.true_boxes and not options.images:
        parser.error("--true_boxes goes only with --images")

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        images = options.images or _generate(scratch / "images", _COMMON_SIZES)
        if not (paths := sorted(path for path in images.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)):
            parser.error(f"{images} holds no images")
        result = speed(paths, options.image_size, options.rounds) | storage(scratch)
        if options.growth:
            result |= growth(scratch, options.growth)
        if options.true_boxes:
            result |= recall(scratch, images, options.true_boxes, options.image_size)
    print_result(result, options.json)


if __name__ == "__main__":
    main()
