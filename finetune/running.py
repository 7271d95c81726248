"""What the tasks' `evaluate`, `predict` and `ask` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from jsonargparse import Namespace
from PIL import Image

from pretrain.commands.shared import ranks_if_launched
from pretrain.common.commandline import print_result
from pretrain.common.files import atomic_write, to_json, writing
from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.evaluations import record_evaluation
from pretrain.inference.outputs import prepare_destination
from pretrain.model.stored import StoredModel, load_model_for
from pretrain.shards.reader import Shards
from sgparse.safe_text import printable

Model = TypeVar("Model", bound=StoredModel)

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def model_and_shards(model_class: type[Model], options: Namespace) -> tuple[Model, Shards]:
    shards = Shards(options.shards)
    return load_model_for(model_class, options.model, shards.extractor, options.allow_other_extractor), shards


@contextmanager
def running(model: StoredModel) -> Iterator[Ranks]:
    """Join the launcher's ranks, if there is one, and put `model` on this rank's device."""
    with ranks_if_launched() as ranks, fast_inference(ranks.device):
        model.to(ranks.device)
        yield ranks


def report_figures(figures: dict[str, Any], options: Namespace, ranks: Ranks) -> None:
    """Print them, and keep them for the report of the model's run."""
    if ranks.is_main:
        record_evaluation(options.model, vars(options), figures)
        print_result(figures, options.json)


def asked_model(model_class: type[Model], options: Namespace) -> Model:
    """That of `asking_parser`, once it is clear that any --picture can be written."""
    if options.get("picture"):
        prepare_destination(options.picture, _PICTURE_SUFFIXES, [options.photograph])
    return model_class.from_pretrained(options.model, extractor_weights=options.weights)


def save_picture(picture: Image.Image, path: Path) -> None:
    with writing(path), atomic_write(path) as temporary:
        picture.save(temporary, Image.registered_extensions()[path.suffix.lower()])


def print_shares(shares: dict[str, float], noun: str, as_json: bool) -> None:
    """Answers or choices, with their probabilities."""
    if as_json:
        print(to_json([{noun: text, "probability": share} for text, share in shares.items()]))
    else:
        print("\n".join(f"{share:6.1%}  {printable(text)}" for text, share in shares.items()))
