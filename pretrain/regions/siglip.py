"""The extractor for dual encoders such as SigLIP and CLIP, which also embed whole images and texts."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from pretrain.common.devices import has_bf16
from pretrain.common.errors import InputError
from pretrain.common.hub import is_cached, quiet_transformers
from pretrain.regions.encoders import FeatureMaps, TransformersEncoder, weights_file_of
from pretrain.regions.grid import DEFAULT_GRID, EncoderExtractor
from pretrain.regions.types import Vector

log = logging.getLogger(__name__)

DEFAULT_WEIGHTS = "google/siglip-base-patch16-224"


class DualEncoder(TransformersEncoder):
    """An image tower and a text tower of transformers, whose vectors are compared by their cosine."""

    def __init__(self, name: str, weights_file: Path, device: torch.device) -> None:
        super().__init__(name, weights_file)
        self.logit_scale = float(getattr(self.network, "logit_scale", torch.zeros(())).detach().exp())
        self.tokenizer = self._load_tokenizer()
        self.crops = bool(getattr(self.processor, "do_center_crop", False))
        self._has_warned_of_length = False
        self._is_siglip = self.network.config.model_type == "siglip"
        if self._is_siglip:
            # Only the last position is pooled. Its result is broadcast over the others, which nothing reads.
            last_mlp = self.network.text_model.encoder.layers[-1].mlp
            last_mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:])
        self.network.to(device, torch.bfloat16 if has_bf16(device) else torch.float32)

    def _part_to_run(self, model: Any) -> Any:
        kind = model.config.model_type
        for tower, method in (("text", "get_text_features"), ("image", "get_image_features")):
            if not hasattr(model, method):
                raise InputError(
                    f"{self.name}: a model of type {kind} has no {tower} tower;"
                    f" the siglip extractor needs a dual encoder, such as {DEFAULT_WEIGHTS}"
                )
        if kind == "siglip2":  # the checkpoints of a fixed size have the type `siglip`
            raise InputError(
                f"{self.name}: takes images of any shape (NaFlex); give a SigLIP 2 of a fixed size"
            )
        return model

    def _load_tokenizer(self) -> Any:
        tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(
            self.name, trust_remote_code=False, local_files_only=is_cached(self.name, "tokenizer_config.json")
        )
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # what transformers makes of missing files
            raise InputError(f"{self.name}: lacks the tokenizer of its text tower")
        return tokenizer

    def crop(self, image: Image.Image) -> np.ndarray:
        """Cut out and resize the part of an image that the model's own processor shows it."""
        processed = self.processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")
        return processed.pixel_values[0].permute(1, 2, 0).byte().numpy()

    def encode(self, pixels: Tensor) -> FeatureMaps:
        """Encode square images. Where each has its crop beneath it, the vector is that of the crop."""
        side = pixels.shape[3]
        views = pixels.to(self.network.device, self.network.dtype).split(side, dim=2)
        outputs = [self.network.get_image_features(pixel_values=view) for view in views]
        hidden = outputs[0].last_hidden_state
        encoded = FeatureMaps(hidden) if hidden.ndim == 4 else self._of_tokens(hidden, side)
        return encoded._replace(vectors=F.normalize(outputs[-1].pooler_output.float()))

    @torch.inference_mode()
    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Compute a vector of length 1 for each text, which is cut at the tower's longest input."""
        positions = self.network.config.text_config.max_position_embeddings
        longest = min(positions, self.tokenizer.model_max_length)
        if not self._has_warned_of_length and len(self.tokenizer(max(texts, key=len)).input_ids) > longest:
            self._has_warned_of_length = True
            log.warning(f"{self.name} reads only the first {longest} tokens of a text, and some have more")
        # SigLIP was trained on lower-case text, padded to its full length, without an attention mask.
        inputs = self.tokenizer(
            [text.lower() for text in texts] if self._is_siglip else list(texts),
            padding="max_length" if self._is_siglip else True,
            padding_side="right",
            truncation=True,
            max_length=longest,
            return_attention_mask=not self._is_siglip,
            return_token_type_ids=False,
            return_tensors="pt",
        )
        output = self.network.get_text_features(**inputs.to(self.network.device))
        return F.normalize(output.pooler_output.float())


class SiglipExtractor(EncoderExtractor):
    """A grid over a dual encoder's image tower, with the encoder's own vectors of images and captions."""

    name = "siglip"
    encoder: DualEncoder

    def __init__(
        self, weights: str = DEFAULT_WEIGHTS, image_size: int | None = None, grid: int | str = DEFAULT_GRID
    ) -> None:
        super().__init__(weights, None, grid)
        if image_size not in (None, self.image_size):
            raise InputError(
                f"--image_size {image_size}: the vectors of {weights} hold only at {self.image_size};"
                " choose --weights that were trained at that size"
            )
        self.logit_scale = self.encoder.logit_scale
        self.half_precision &= self.encoder.network.dtype == torch.float32
        self._texts_per_batch = 512 if self.device.type == "cuda" else 32

    def _load_encoder(self, weights: str, image_size: int | None) -> DualEncoder:
        return DualEncoder(weights, weights_file_of(weights), self.device)

    def resize(self, image: Image.Image) -> Image.Image:
        """Squash the image for its regions. For CLIP, whose vector is of a crop, stack that crop below."""
        squashed = super().resize(image)
        if not self.encoder.crops:
            return squashed
        return Image.fromarray(np.vstack([np.asarray(squashed), self.encoder.crop(image)]))

    def embed_texts(self, texts: Sequence[str]) -> Iterator[Vector]:
        distinct, vectors = list(dict.fromkeys(texts)), dict[str, Vector]()
        for text in texts:
            if text not in vectors:
                batch = distinct[len(vectors) : len(vectors) + self._texts_per_batch]
                encoded = self.encoder.encode_texts(batch)
                if not encoded.isfinite().all():
                    raise InputError(f"the text tower of {self.info} gives values that are not finite")
                vectors.update(zip(batch, encoded.half().cpu().numpy(), strict=True))
            yield vectors[text]
