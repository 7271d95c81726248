"""What the importers share: fitting foreign tensors to our parameters, and writing the model."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import tokenizers
import torch
from pydantic import Field, TypeAdapter
from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, validating, write_json
from pretrain.common.model_card import write_card
from pretrain.common.tensors import WEIGHTS_FILE, save_tensors
from pretrain.model.config import ModelConfig
from pretrain.model.metadata import CONFIG_FILE, FORMAT_VERSION, ModelMetadata
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.bottom_up.foreign import Shapes, check_shapes
from pretrain.regions.catalog import without_local_paths
from pretrain.regions.types import ExtractorInfo

MAX_LAYERS = 256
IN_LAYER = re.compile(r"(?P<stack>\w+)\.(?P<number>\d+)\.(?P<side>text_|visual_|)(attention_)?(?P<part>.+)")
"""Splits the name of one of our modules, such as co_attention.3.visual_output.norm."""

_Size = Annotated[int, Field(gt=0, le=2**20)]


@dataclass
class ImportedModel:
    """Foreign weights under our names, with all that a stored model needs but its extractor."""

    config: ModelConfig
    tokenizer: Tokenizer
    weights: dict[str, Tensor]
    kind: str
    head: dict[str, Any]

    def imported_features(self, name: str) -> ExtractorInfo:
        width = self.weights["backbone.region_embedding.features.weight"].shape[1]
        classes = len(self.weights.get("region_decoder.bias", ()))
        return ExtractorInfo("imported", name, width, classes, "distribution" if classes else "none")

    def fit_to_detector(self, detector: ExtractorInfo) -> None:
        """Check a detector's sizes, and drop the background: class 0 of imported features, but not of its."""
        place, own = detector.settings["weights"], self.imported_features("")
        if detector.feature_width != own.feature_width:
            raise InputError(f"{place}: gives {detector.feature_width} features, not {own.feature_width}")
        if own.class_count not in (0, detector.class_count + 1):
            raise InputError(f"{place}: has {detector.class_count} classes, not {own.class_count - 1}")
        self.weights |= {name: rows[1:] for name, rows in self.weights.items() if "region_decoder" in name}

    def save(self, folder: Path, extractor: ExtractorInfo) -> None:
        """Write the model. Nothing is known of its training images, so it gets no record of them."""
        shared = without_local_paths(extractor)
        metadata = ModelMetadata(FORMAT_VERSION, self.kind, asdict(self.config), shared, self.head)
        with atomic_write(folder) as temporary:
            temporary.mkdir(parents=True)
            save_tensors(temporary / WEIGHTS_FILE, self.weights)
            self.tokenizer.save(temporary)
            write_json(temporary / CONFIG_FILE, asdict(metadata))
            write_card(temporary)


def model_config(place: object, settings: dict[str, Any], keys: dict[str, str], **others: Any) -> ModelConfig:
    """Translate a foreign config. `keys` says where its `settings` hold each of our sizes."""
    with validating(place):
        sizes = TypeAdapter(dict[str, _Size]).validate_python(
            {key: settings.get(key) for key in keys.values()}
        )
        ours = {name: sizes[key] for name, key in keys.items()} | others
        ours["max_tokens"] = min(ours.get("max_tokens", ours["positions"]), ours["positions"])
        config = TypeAdapter(ModelConfig).validate_python(
            ours | {"dropout": settings.get("hidden_dropout_prob")}
        )
    if config.text_layers > MAX_LAYERS:
        raise InputError(f"{place}: has more than the limit of {MAX_LAYERS} layers")
    return config


def require_settings(place: object, rules: Iterable[tuple[str, object, object]]) -> None:
    """Refuse what our model cannot express. A rule is a foreign key, its value, and the one value allowed."""
    for key, value, ours in rules:
        if value != ours:
            raise InputError(f"{place}: {key} is {value}, but our model can only express {ours}")


def bert_tokenizer(vocabulary: str, place: object) -> Tokenizer:
    """Build a lower-casing WordPiece tokenizer from the text of a vocab.txt."""
    tokens = [line.strip() for line in vocabulary.rstrip().split("\n")]  # as the official reader does
    ids = {token: number for number, token in enumerate(tokens)}
    if len(ids) < len(tokens) or not ids.keys() >= {"[UNK]", "[CLS]", "[SEP]", "[MASK]"}:
        raise InputError(
            f"{place}: is not BERT's list of distinct tokens, with [UNK], [CLS], [SEP] and [MASK]"
        )
    return Tokenizer(tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(ids).to_str()), "[MASK]")


def parameter_shapes(
    config: ModelConfig, tokenizer: Tokenizer, feature_width: int, classes: int = 0
) -> Shapes:
    """The shapes of the backbone's parameters, and with `classes` those of the pretraining heads."""
    with torch.device("meta"):
        model = PretrainingModel(
            config, tokenizer, ExtractorInfo("", "", feature_width, classes), bool(classes)
        )
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def shape_in(source: Path, tensors: Mapping[str, Tensor], name: str) -> tuple[int, ...]:
    if name not in tensors or tensors[name].ndim != 2:
        raise InputError(f"{source}: lacks the matrix {name}")
    return tensors[name].shape


def converted(
    source: Path, what: str, tensors: dict[str, Tensor], shapes: Shapes, parts_of: Callable[[str], list[str]]
) -> dict[str, Tensor]:
    """Build our parameters, each from its foreign parts. `tensors` is emptied meanwhile, to save memory."""
    plan = {name: parts_of(name) for name in shapes}
    wanted = {
        part: (rows // len(plan[name]), *rest)
        for name, (rows, *rest) in shapes.items()
        for part in plan[name]
    }
    check_shapes(source, what, tensors, wanted)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise InputError(f"{source}: {broken[0]} holds a value that is not finite")
    return {name: torch.cat([tensors.pop(part) for part in parts]).float() for name, parts in plan.items()}
