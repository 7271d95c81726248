"""The vision models of timm and transformers behind one interface: pixels in, a feature map out."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.files import read_json
from pretrain.common.hub import is_cached, quiet_transformers, weights_folder
from pretrain.common.tensors import WEIGHTS_FILE
from pretrain.regions.extractor import fold_batch_norms

_CONFIG_FILE = "config.json"
_OLDER_WEIGHTS_FILE = "pytorch_model.bin"  # both libraries read it as tensors alone


class Preprocessing(NamedTuple):
    """How an encoder wants its images resized and normalised."""

    size: int
    resampling: Image.Resampling
    mean: Sequence[float]
    std: Sequence[float]


class FeatureMaps(NamedTuple):
    """An image encoder's feature maps for B images, and its whole-image vectors if it has any."""

    maps: Tensor  # [B, D, H, W]
    class_tokens: Tensor | None = None  # [B, D]
    vectors: Tensor | None = None  # [B, V], of a dual encoder


class Encoder(ABC):
    """A vision model that turns normalised pixels into a feature map."""

    network: Any
    patch_size: int | None = None
    class_names: Sequence[str] = ()

    def __init__(self, name: str, weights_file: Path) -> None:
        self.name, self.weights_file = name, weights_file

    @abstractmethod
    def preprocessing(self) -> Preprocessing: ...

    @abstractmethod
    def encode(self, pixels: Tensor) -> FeatureMaps: ...

    def classify(self, features: Tensor) -> Tensor:
        """Compute the logits of [N, D] features, if there are `class_names`."""
        raise NotImplementedError

    def _of_tokens(self, tokens: Tensor, image_size: int) -> FeatureMaps:
        """Arrange tokens as a map. The patches come last, unless they were merged, as in Swin."""
        side = math.isqrt(tokens.shape[1])
        if self.patch_size and image_size // self.patch_size <= side:
            side = image_size // self.patch_size
        elif side**2 != tokens.shape[1]:
            raise ValueError(f"its {tokens.shape[1]} tokens form no square")
        maps = tokens[:, -(side**2) :].mT.unflatten(2, (side, side))
        return FeatureMaps(maps, tokens[:, 0] if tokens.shape[1] > side**2 else None)


class TimmEncoder(Encoder):
    """A vision model of timm."""

    def __init__(self, name: str, weights_file: Path, image_size: int | None) -> None:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset

        super().__init__(name, weights_file)
        folder = weights_file.parent
        about = read_json(folder / _CONFIG_FILE, dict[str, Any])
        is_fixed = about.get("pretrained_cfg", about).get("fixed_input_size")
        resized = {"img_size": image_size} if image_size and is_fixed else {}
        self.network = network = timm.create_model(f"local-dir:{folder}", pretrained=True, **resized).eval()
        if isinstance(network, timm.models.ResNet):
            fold_batch_norms(network)
        patch = getattr(getattr(network, "patch_embed", None), "patch_size", None)
        self.patch_size = patch[0] if isinstance(patch, tuple) else patch
        self._channels_last = getattr(network, "output_fmt", None) == "NHWC"
        size = image_size or self.preprocessing().size
        with torch.no_grad():
            output = network.forward_features(torch.zeros(1, 3, size, size))
        self._gives_map = isinstance(output, Tensor) and output.ndim == 4
        # Only a head that averages the map can classify a part of it.
        averages = not any("AttentionPool" in type(part).__name__ for part in network.modules())
        subset, about = infer_imagenet_subset(network), network.pretrained_cfg
        # The head of a CLIP tower that was not fine-tuned projects into CLIP's space, and knows no classes.
        is_projection = "clip" in f"{about.get('architecture')} {about.get('tag')}" and not subset
        if self._gives_map and averages and not is_projection:
            describe = ImageNetInfo(subset).index_to_description if subset else str
            self.class_names = [describe(index) for index in range(network.num_classes)]

    def preprocessing(self) -> Preprocessing:
        about = self.network.pretrained_cfg
        resampling = Image.Resampling[about["interpolation"].upper()]
        return Preprocessing(about["input_size"][-1], resampling, about["mean"], about["std"])

    def encode(self, pixels: Tensor) -> FeatureMaps:
        if self._gives_map:
            maps = self.network.forward_features(pixels)
            return FeatureMaps(maps.permute(0, 3, 1, 2) if self._channels_last else maps)
        if not hasattr(self.network, "forward_intermediates"):
            return self._of_tokens(self.network.forward_features(pixels), pixels.shape[3])
        tokens, [maps] = self.network.forward_intermediates(pixels, indices=1, norm=True)
        return FeatureMaps(maps, None if getattr(self.network, "cls_token", None) is None else tokens[:, 0])

    def classify(self, features: Tensor) -> Tensor:
        cells = features[:, None, None, :] if self._channels_last else features[:, :, None, None]
        return self.network.forward_head(cells)


class TransformersEncoder(Encoder):
    """A vision model of transformers, or the vision tower of one."""

    def __init__(self, name: str, weights_file: Path) -> None:
        super().__init__(name, weights_file)
        network, report = quiet_transformers().AutoModel.from_pretrained(
            weights_file.parent, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        self.network = self._part_to_run(network).eval()
        if missing := [key for key in report["missing_keys"] if "pooler." not in key]:
            tower = " of its text tower" if min(missing).startswith("text_") else ""
            raise InputError(f"{name}: the checkpoint lacks {min(missing)}{tower}")
        vision = getattr(network, "vision_model", network)
        config, arguments = vision.config, inspect.signature(vision.forward).parameters
        self._refusal = f"{name}: a model of type {config.model_type} gives no map of an image"
        # A decoder's outputs are no places in the image, and a masked autoencoder shuffles its patches.
        if "pixel_values" not in arguments or config.is_encoder_decoder or hasattr(config, "mask_ratio"):
            raise InputError(self._refusal)
        # Before the patches may stand a class token, a distillation token and registers.
        self._max_extra_tokens = 2 + getattr(config, "num_register_tokens", 0)
        self.patch_size = getattr(config, "patch_size", None)
        self._settings = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}

    def _part_to_run(self, model: Any) -> Any:
        return getattr(model, "vision_model", model)

    @cached_property
    def processor(self) -> Any:
        return quiet_transformers().AutoImageProcessor.from_pretrained(
            self.name,
            trust_remote_code=False,
            local_files_only=is_cached(self.name, "preprocessor_config.json"),
        )

    def preprocessing(self) -> Preprocessing:
        """Read off what the processor makes of black and red and white, as its settings have many forms."""
        images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "red", "white")]
        pixels = self.processor(images, return_tensors="pt").pixel_values
        if pixels.ndim != 4:
            raise InputError(f"{self._refusal}: it takes video, tiles or loose patches")
        black, red, white = pixels.double().mean((2, 3))
        if red[0] == black[0]:
            raise InputError(f"{self.name}: takes its colours in another order than RGB")
        mean, std = -black / (white - black), 1 / (white - black)
        resampling = Image.Resampling(self.processor.resample)
        return Preprocessing(pixels.shape[3], resampling, mean.tolist(), std.tolist())

    def encode(self, pixels: Tensor) -> FeatureMaps:
        output = self.network(pixel_values=pixels, **self._settings).last_hidden_state
        if output.ndim == 4:
            return FeatureMaps(output)
        encoded = self._of_tokens(output, pixels.shape[3])
        if output.shape[1] - encoded.maps[0, 0].numel() > self._max_extra_tokens:
            raise InputError(f"{self._refusal}: it mixes its patches with others, such as detection tokens")
        return encoded


def load_encoder(name: str, image_size: int | None) -> Encoder:
    """Load a vision model from a folder or the hub. Its config.json tells which library it is for."""
    file = weights_file_of(name)
    if "architecture" in read_json(file.with_name(_CONFIG_FILE), dict[str, Any]):
        return TimmEncoder(name, file, image_size)
    return TransformersEncoder(name, file)


def weights_file_of(name: str) -> Path:
    files, failures = (WEIGHTS_FILE, _OLDER_WEIGHTS_FILE), []
    for file in sorted(files, key=lambda file: not is_cached(name, file)):
        try:
            if (path := weights_folder(name, (_CONFIG_FILE, file)) / file).exists():
                return path
        except InputError as error:
            failures.append(error)
    raise failures[0] if failures else InputError(f"{name}: holds neither {' nor '.join(files)}")
