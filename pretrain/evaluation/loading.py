"""A pretrained model for given shards."""

from pathlib import Path

from pretrain.errors import InputError
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.start import load_model_for
from pretrain.shards.reader import Shards


def model_for(folder: Path, shards: Shards, allow_other_extractor: bool) -> PretrainingModel:
    """Refuses shards on which any of its objectives could not be judged."""
    model = load_model_for(PretrainingModel, folder, shards.extractor, allow_other_extractor)
    model.require_heads()
    shards.check_fit_for_pretraining()
    if model.extractor.class_count != shards.extractor.class_count:
        raise InputError(
            f"{folder} predicts {model.extractor.class_count} region classes,"
            f" but {shards} has {shards.extractor.class_count}"
        )
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError(f"{folder}: its weights are not all finite")
    return model
