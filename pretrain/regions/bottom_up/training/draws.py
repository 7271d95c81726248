"""The detector's random decisions, for `pretrain.draws`."""

from enum import IntEnum


class Draw(IntEnum):
    """Changing a number changes every run."""

    IMAGE_ORDER = 40
    FLIP = 41
    ANCHOR_SAMPLE = 42
    REGION_SAMPLE = 43
