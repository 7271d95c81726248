"""A model as a folder: config.json, model.safetensors and the tokenizer."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, write_json
from pretrain.common.model_card import without_paths, write_card
from pretrain.common.tensors import WEIGHTS_FILE, load_checked_tensors, save_tensors
from pretrain.model.arguments import is_list, listed
from pretrain.model.bert import start_text_stream
from pretrain.model.config import ModelConfig
from pretrain.model.lazy_extractor import ImagesLike, LazyExtractor, checked_image
from pretrain.model.metadata import (
    CONFIG_FILE,
    ERNIE_VIL,
    FORMAT_VERSION,
    ModelMetadata,
    model_folder,
    read_metadata,
)
from pretrain.model.packing import Packer
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.catalog import without_local_paths
from pretrain.regions.types import ExtractorInfo, check_extractor
from pretrain.shards.training_images import TrainingImages

log = logging.getLogger(__name__)

_FIRST_LAYER = "backbone.region_embedding.features"

Inputs = TypeVar("Inputs")


def parts_of(names: Iterable[str]) -> set[str]:
    """The top-level attributes that these parameter names lie under."""
    return {name.partition(".")[0] for name in names}


class StoredModel(nn.Module):
    """A module that is saved and loaded with its settings, its tokenizer and its extractor's identity.

    A subclass names its `kind` and `config_type`, and keeps the two-stream Transformer as `backbone`.
    """

    kind: ClassVar[str]
    """The name of its task."""
    lacking: ClassVar[str] = "head for this task"
    """What a model of another kind lacks, for the error."""
    config_type: ClassVar[type[Any]]
    is_partial: ClassVar[bool] = False
    """Whether it loads only its own parts of a stored model that may have more."""

    def __init__(self, config: Any, tokenizer: Tokenizer, extractor: ExtractorInfo) -> None:
        super().__init__()
        self.config, self.tokenizer, self.extractor = config, tokenizer, extractor
        self.lazy_extractor = LazyExtractor(extractor)
        self.training_images = TrainingImages()

    @property
    def architecture(self) -> str:
        return ERNIE_VIL

    @classmethod
    def class_of(cls, folder: Path, architecture: str) -> type[Self]:
        """The subclass for the model in `folder`, where one kind of model has several architectures."""
        return cls

    def head_settings(self) -> dict[str, Any]:
        """The subclass's further constructor arguments, as JSON values."""
        return {}

    @classmethod
    def new_tokenizer(cls, config: Any, texts: Sequence[str]) -> Tokenizer:
        """The tokenizer of a model that starts from no other. `texts` are the training ones."""
        return Tokenizer.of_checkpoint(config.text_checkpoint)

    def start_text(self, glove: Path | None) -> None:
        """Load pretrained text weights into a model that starts from no other."""
        start_text_stream(self.backbone, self.config)  # type: ignore[arg-type]

    @property
    def parts(self) -> set[str]:
        """The attributes that hold weights."""
        return parts_of(name for name, _ in self.named_parameters())

    def reusable_parts(self, earlier: ModelMetadata) -> set[str]:
        """The parts that mean the same in the model of `--init`. The others, and any it lacks, start new."""
        return (
            self.parts if (earlier.kind, earlier.head) == (self.kind, self.head_settings()) else {"backbone"}
        )

    @classmethod
    def from_pretrained(cls, folder: str | Path, *, extractor_weights: str | Path | None = None) -> Self:
        """Load an export, a checkpoint or a model of the Hugging Face hub, on the CPU, for evaluation.

        Give `extractor_weights` if the weights that made its training shards have moved.
        """
        name, folder = folder, model_folder(folder)
        metadata, weights = read_metadata(folder), load_checked_tensors(folder / WEIGHTS_FILE)
        with torch.device("meta"):
            model = cls.from_metadata(name, folder, metadata, parts_of(weights))
        model.load_weights(folder, weights, model.parts if cls.is_partial else None)
        model.training_images = TrainingImages.load(folder)
        if extractor_weights:  # also for `save_pretrained` to keep
            path = Path(extractor_weights)
            model.extractor.settings["weights"] = str(path.resolve() if path.exists() else extractor_weights)
        model.lazy_extractor = LazyExtractor(model.extractor, str(name))
        return model.eval()

    @classmethod
    def from_metadata(cls, name: object, folder: Path, metadata: ModelMetadata, parts: set[str]) -> Self:
        """Build the model that the user calls `name`, without its weights, which have these `parts`."""
        if metadata.kind != cls.kind:
            raise InputError(f"{name}: is a {metadata.kind} model, and has no {cls.lacking}")
        model_class = cls.class_of(folder, metadata.architecture)
        config = metadata.config(folder, model_class.config_type)
        return model_class(config, Tokenizer.load(folder), metadata.extractor, **metadata.head)

    def extract(self, photograph: ImagesLike) -> Any:
        """Extract an image's `Regions`, or a list for a list. Every method takes them in its place."""
        found = dict(self.lazy_extractor.regions_of_each(listed(photograph, "photograph", checked_image)))
        return [found[place] for place in range(len(found))] if is_list(photograph) else found[0]

    @property
    def packer(self) -> Packer:
        return Packer(self.tokenizer, self.config.max_tokens, self.config.image_token)

    def report_cut(self, texts: Iterable[str]) -> int:
        """Warn of the texts whose ends this model does not read, and return how many they are."""
        if cut := self.tokenizer.count_cut(texts, limit := self.config.max_tokens):
            which = f"{cut:,} texts are" if cut > 1 else "a text is"
            log.warning(f"{which} cut at {limit} tokens, the max_tokens of {self.lazy_extractor.owner}")
        return cut

    def is_trained(self, layer: str) -> bool:
        """Whether training reached this linear layer: its bias has left zero, if the first layer's has."""
        first, own = (self.get_parameter(f"{name}.bias") for name in (_FIRST_LAYER, layer))
        return bool(own.any() or not first.any())

    def require_trained(self, layer: str) -> None:
        """Refuse to use a head that training never reached, as its outputs would be random."""
        if not self.is_trained(layer):
            raise InputError(
                f"{self.lazy_extractor.owner}: its {layer} was never trained, as no loss depended on it;"
                " train it with --init and a weight for that objective"
            )

    def on_device(self, inputs: Inputs) -> Inputs:
        device = next(self.parameters()).device
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn dropout and gradients off, and afterwards restore the mode that the model was in."""
        was_training = self.training
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            self.train(was_training)

    def infer(self, *inputs: Any) -> Any:
        """Run a forward pass in evaluation mode, on whichever device the model is."""
        with self.evaluating():
            return self(*self.on_device(inputs))

    def load_weights(
        self, folder: Path, weights: Mapping[str, Tensor], parts: Collection[str] | None = None
    ) -> None:
        """Take every parameter, or those of some `parts`. None may be missing or left over."""
        given, wanted = (
            {name: weight for name, weight in named if parts is None or name.partition(".")[0] in parts}
            for named in (weights.items(), self.named_parameters())
        )
        for name in sorted(given.keys() | wanted.keys()):
            if name not in given or name not in wanted or given[name].shape != wanted[name].shape:
                raise InputError(f"{folder / WEIGHTS_FILE}: {name} does not fit the model of {CONFIG_FILE}")
        # Copied, since tensors in a mapped file are unaligned, which is slower and rounds differently.
        copies = {name: weight.to(torch.float32, copy=True) for name, weight in given.items()}
        self.load_state_dict(copies, strict=False, assign=True)

    def save_pretrained(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / WEIGHTS_FILE) as temporary:
            save_tensors(temporary, self.state_dict())
        self.save_config(folder)
        write_card(folder)

    def save_config(self, folder: Path) -> None:
        """Write everything but the weights."""
        self.tokenizer.save(folder)
        self.training_images.save(folder)
        metadata = ModelMetadata(
            FORMAT_VERSION,
            self.kind,
            without_paths(asdict(self.config)),
            without_local_paths(self.extractor),
            self.head_settings(),
            self.architecture,
        )
        write_json(folder / CONFIG_FILE, asdict(metadata))


def check_shards_fit(config: object, extractor: ExtractorInfo) -> None:
    if isinstance(config, ModelConfig) and config.image_token == "pooled" and not extractor.has_pooled:
        raise InputError(f"model.image_token is 'pooled', but the shards of {extractor} hold no pooled map")


def check_model_fits(model: StoredModel, extractor: ExtractorInfo, allow_other: bool) -> None:
    """Refuse to run `model` on shards from `extractor`, unless it is the model's own or `allow_other`."""
    name, flag = model.lazy_extractor.owner, "--allow_other_extractor"
    check_extractor(name, model.extractor, extractor, allow_other=allow_other, flag=flag)
    check_shards_fit(model.config, extractor)
