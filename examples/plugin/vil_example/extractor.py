"""An extractor without weights: each cell of a grid is a region, and its thumbnail is its features."""

import numpy as np
from torchvision.ops import roi_align

from finetune import extending as vil

SIDE = 96


class Thumbnails(vil.Extractor):
    batch_size = 32

    def __init__(self, cells: int = 3, size: int = 4):
        super().__init__()
        self.cells, self.size = cells, size
        self.info = vil.ExtractorInfo(
            name="thumbnails",
            identity=f"{size} x {size}",  # whatever decides the features' meaning; usually the weights' hash
            feature_width=3 * size * size,
            settings={"cells": cells, "size": size},
        )

    def resize(self, image):
        return image.resize((SIDE, SIDE))

    def regions_of(self, pixels, original_sizes):
        grid = pixels.new_tensor([(x, y, x + 1, y + 1) for y, x in np.ndindex(self.cells, self.cells)])
        return self.regions_at(pixels, original_sizes, [grid / self.cells] * len(pixels))

    def regions_at(self, pixels, original_sizes, boxes):
        thumbnails = roi_align(pixels, boxes, self.size, spatial_scale=SIDE, aligned=True).flatten(1)
        features = thumbnails.half().cpu().split([len(own) for own in boxes])
        return [
            vil.Regions(np.int32(size), own.cpu().numpy() * np.float32([*size, *size]), rows.numpy())
            for size, own, rows in zip(original_sizes, boxes, features, strict=True)
        ]
