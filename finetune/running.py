"""What the tasks' `evaluate`, `predict` and `ask` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from jsonargparse import Namespace

from pretrain.commandline import Parser, print_result
from pretrain.commands.shared import ranks_if_launched
from pretrain.engine.precision import fast_inference
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.evaluations import record_evaluation
from pretrain.model.start import load_model_for
from pretrain.model.stored import StoredModel
from pretrain.shards.reader import Shards

Model = TypeVar("Model", bound=StoredModel)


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


def asking_parser(program: str, about: str | None, text: str) -> Parser:
    """For a command on one photograph and one `text`."""
    parser = Parser(program, about)
    parser.add_argument("model", type=Path, help="a fine-tuned model, such as RUN/model")
    parser.add_argument("photograph", type=Path)
    parser.add_argument(text)
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    parser.add_argument("--json", action="store_true")
    return parser
