"""A model as a folder: config.json, model.safetensors and the tokenizer."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pretrain.errors import InputError
from pretrain.files import published, read_json, read_versioned_json, validating, write_json
from pretrain.model.packing import RegionInput, TextInput
from pretrain.model.sight import Sight
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo
from pretrain.tensor_files import WEIGHTS_FILE, load_checked_tensors, save_tensors

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
ERNIE_VIL = "ernie-vil"

Config = TypeVar("Config")
Inputs = TypeVar("Inputs")


@dataclass
class Description:
    format_version: int
    kind: str
    model: dict[str, Any]
    extractor: ExtractorInfo
    head: dict[str, Any] = field(default_factory=dict)
    architecture: str = ERNIE_VIL

    def config(self, folder: Path, config_type: type[Config]) -> Config:
        with validating(folder / CONFIG_FILE):
            return TypeAdapter(config_type).validate_python(self.model)


def read_description(folder: Path) -> Description:
    if not (folder / CONFIG_FILE).exists():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise InputError(f"{folder}: no exported model here (no {CONFIG_FILE}){hint}")
    if read_json(folder / CONFIG_FILE, dict[str, Any]).get("kind") == "detector":
        raise InputError(f"{folder}: is a detector; it goes to `shard --extractor bottom-up --weights`")
    return read_versioned_json(folder / CONFIG_FILE, Description, FORMAT_VERSION)


class StoredModel(nn.Module):
    """Weights, and all that it takes to feed them."""

    kind: ClassVar[str]
    lacking: ClassVar[str]
    """What a model of another kind lacks, for the error."""
    config_type: ClassVar[type[Any]]

    def __init__(self, config: Any, tokenizer: Tokenizer, extractor: ExtractorInfo) -> None:
        super().__init__()
        self.config, self.tokenizer, self.extractor = config, tokenizer, extractor
        self.sight = Sight(extractor)

    @property
    def architecture(self) -> str:
        return ERNIE_VIL

    @classmethod
    def class_of(cls, folder: Path, architecture: str) -> type[Self]:
        """Where one kind of model has several architectures, the subclass for the one in `folder`."""
        return cls

    def head_settings(self) -> dict[str, Any]:
        """The subclass's further constructor arguments, as JSON values."""
        return {}

    @classmethod
    def from_pretrained(cls, folder: str | Path, *, extractor_weights: str | Path | None = None) -> Self:
        """Load an exported model or a checkpoint, on the CPU and in evaluation mode.

        Give `extractor_weights` if the weights that made its training shards have moved.
        """
        folder = Path(folder)
        description = read_description(folder)
        if description.kind != cls.kind:
            raise InputError(f"{folder}: is a {description.kind} model, and has no {cls.lacking}")
        model_class = cls.class_of(folder, description.architecture)
        config = description.config(folder, model_class.config_type)
        with torch.device("meta"):
            model = model_class(config, Tokenizer.load(folder), description.extractor, **description.head)
        model.load_weights(folder, load_checked_tensors(folder / WEIGHTS_FILE))
        if extractor_weights:  # also for `save_pretrained` to keep
            path = Path(extractor_weights)
            model.extractor.settings["weights"] = str(path.resolve() if path.exists() else extractor_weights)
        model.sight = Sight(model.extractor, str(folder))
        return model.eval()

    def on_device(self, inputs: Inputs) -> Inputs:
        device = next(self.parameters()).device
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)

    @torch.no_grad()
    def infer(self, text: TextInput, regions: RegionInput) -> Any:
        """A pass without dropout, in whichever mode and on whichever device the model is."""
        was_training = self.training
        try:
            return self.eval()(*self.on_device((text, regions)))
        finally:
            self.train(was_training)

    def load_weights(
        self, folder: Path, weights: Mapping[str, Tensor], prefix: str | tuple[str, ...] = ""
    ) -> None:
        """Take every parameter whose name starts with `prefix`. None may be missing or left over."""
        given = {name: weight for name, weight in weights.items() if name.startswith(prefix)}
        wanted = {name: weight for name, weight in self.named_parameters() if name.startswith(prefix)}
        for name in sorted(given.keys() | wanted.keys()):
            if name not in given or name not in wanted or given[name].shape != wanted[name].shape:
                raise InputError(f"{folder / WEIGHTS_FILE}: {name} does not fit the model of {CONFIG_FILE}")
        # Copied, since tensors in a mapped file are unaligned, which is slower and rounds differently.
        copies = {name: weight.to(torch.float32, copy=True) for name, weight in given.items()}
        self.load_state_dict(copies, strict=False, assign=True)

    def save_pretrained(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with published(folder / WEIGHTS_FILE) as draft:
            save_tensors(draft, self.state_dict())
        self.describe(folder)

    def describe(self, folder: Path) -> None:
        """Write everything but the weights."""
        self.tokenizer.save(folder)
        description = Description(
            FORMAT_VERSION,
            self.kind,
            asdict(self.config),
            self.extractor,
            self.head_settings(),
            self.architecture,
        )
        write_json(folder / CONFIG_FILE, asdict(description))
