"""Every key of a detector's recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from pretrain.engine.spec import TaskRecipe, TaskSpec
from pretrain.regions.bottom_up.config import DetectorConfig


@dataclass(kw_only=True)
class DetectorData:
    """The images and annotations to train on."""

    annotations: Path
    """The folder with Visual Genome's image_data.json, objects.json and attributes.json."""
    images: Path
    """A folder with the images at any depth, each named after its image_id."""
    exclude: list[Path] = field(default_factory=list)
    """Lists of the COCO images that you will evaluate on. Without any, every COCO image is left out."""
    allow_overlap: bool = False
    """Accept a list that matches none of the images."""
    encoding: str = "utf-8"
    """The encoding of those lists."""
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of the images to validate on. The model with the best mAP is kept."""
    max_damaged: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The share of the annotated images that may be missing."""
    class_names: Path | None = None
    """One class a line, with commas between synonyms. By default the commonest names in training."""
    attribute_names: Path | None = None
    """One attribute a line, in the same form."""
    max_classes: PositiveInt = 1600
    """How many of the commonest names to take, where no list is given."""
    max_attributes: PositiveInt = 400
    flip: bool = True
    """Mirror half of the training images."""


@dataclass
class LossConfig:
    """How the losses sample their boxes, and how they are weighted."""

    anchors: PositiveInt = 256
    """The anchors sampled from each image, at most half of them on objects."""
    regions: PositiveInt = 64
    """The regions sampled in the same way, from the proposals and the true boxes."""
    candidates: PositiveInt = 12_000
    """Replaces `model.candidates` in training."""
    proposals: PositiveInt = 2000
    """Replaces `model.proposals` in training."""
    attribute_weight: NonNegativeFloat = 0.5


@dataclass(kw_only=True)
class DetectorRecipe(TaskRecipe):
    """The settings of a run of `train-detector`."""

    model: DetectorConfig = field(default_factory=DetectorConfig)
    backbone: str | None = None
    """A timm ResNet to start from, by hub name or folder. Its stem and first stage stay fixed."""
    data: DetectorData
    losses: LossConfig = field(default_factory=LossConfig)

    free_keys = TaskRecipe.free_keys | {
        *("data.annotations", "data.images", "data.exclude", "data.class_names", "data.attribute_names"),
        *("data.encoding", "data.allow_overlap", "data.max_damaged"),
    }

    def __post_init__(self) -> None:
        if self.backbone and self.model.caffe_strides:
            raise ValueError("timm's ResNets do not have model.caffe_strides; give --backbone null as well")


DETECTOR = TaskSpec(
    "detector", "pretrain.detector.recipes", DetectorRecipe, "pretrain.detector.task:detector_task"
)
