"""The one `evaluate`, `predict` and `ask`, which run any task's `Predictor`.

torch is imported only once the flags are parsed, so that --help is quick.
"""

import logging
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jsonargparse import Namespace
from numpy.typing import ArrayLike
from PIL import Image

from finetune.data import ExampleBatches
from finetune.tasks import AddFlags, TaskSpec
from pretrain.commands.flags import add_model_and_shards
from pretrain.common.accuracy import accuracy
from pretrain.common.commandline import Parser, print_result
from pretrain.common.files import atomic_write, to_json, writing
from pretrain.corpora.rows import add_table_flags
from pretrain.inference.outputs import PICTURE_SUFFIXES, TABLE_SUFFIXES, prepare_destination
from sgparse.safe_text import printable

if TYPE_CHECKING:
    from pretrain.engine.ranks import Ranks
    from pretrain.model.stored import StoredModel

log = logging.getLogger(__name__)

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Predictor:
    """The functions that a task gives to `evaluate`, `predict` and `ask`, and to a run's validation."""

    model_class: type["StoredModel"]
    read: Callable[[Any, Any, Namespace, bool], Any]
    """(model, shards, flags, labelled) -> the examples, usually `ExampleBatches`."""
    predict: Callable[[Any, Any, "Ranks", int, int | None], Any]
    """(model, examples, ranks, batch size, workers) -> the predictions, usually from `map_examples`."""
    score: Callable[[Any, Any], Metrics]
    """(examples, predictions) -> the metrics."""
    write: Callable[[Any, Any, Path], Metrics | None] | None = None
    """(examples, predictions, path) writes the file of `predict`, and may return counts to print."""
    ask: Callable[[Any, Namespace], Metrics | list[Metrics]] | None = None
    """(model, flags) -> the result, or a list of texts, each with its `probability`."""
    suffixes: Collection[str] = TABLE_SUFFIXES
    """The kinds of file that `write` takes. Empty for any."""


class ModelCommand(Parser):
    """The argument parser of a command that runs a model over shards."""

    def __init__(self, program: str, about: str | None, add_flags: AddFlags = add_table_flags) -> None:
        super().__init__(program, about)
        add_model_and_shards(self, required=False)
        add_flags(self)
        self.add_argument("--json", action="store_true", help="print JSON")

    def parse(self, arguments: list[str]) -> Namespace:
        self.options = options = self.parse_args(arguments)
        if bool(options.shards) == bool(options.get("images")):
            self.error("give either --shards or --images" if "images" in options else "--shards is required")
        return options

    @contextmanager
    def running(
        self, model_class: type["StoredModel"], arguments: list[str] | None = None
    ) -> Iterator[tuple[Namespace, Any, Any, "Ranks"]]:
        """Yield the flags, the model on this rank's device, the shards, and any launcher's ranks."""
        options = self.options if arguments is None else self.parse(arguments)

        from pretrain.inference.images import images_for
        from pretrain.inference.loop import running

        model = model_class.from_pretrained(options.model, extractor_weights=options.get("weights"))
        images = images_for(model, options)
        with running(model, options.precision) as self.ranks:
            yield options, model, images, self.ranks

    def report(self, metrics: Metrics) -> None:
        """Print `metrics` once, and keep them for the report of the model's run."""
        from pretrain.engine.run.results import record_evaluation

        if self.ranks.is_main:
            record_evaluation(self.options.model, vars(self.options), _in_brief(metrics))
            print_metrics(metrics, self.options.json)


def evaluate(spec: TaskSpec, program: str, arguments: list[str]) -> None:
    command = ModelCommand(program, spec.flags["evaluate"].__doc__, spec.flags["evaluate"])
    command.parse(arguments)
    predictor: Predictor = pkgutil.resolve_name(spec.predictor)
    with command.running(predictor.model_class) as (options, model, shards, ranks):
        examples = predictor.read(model, shards, options, True)
        predictions, counts = _predict(predictor, model, examples, options, ranks)
        if isinstance(examples, ExampleBatches):
            counts = model.training_images.overlap(examples.examples.resolver, examples.images) | counts
        command.report(ranks.on_main(lambda: predictor.score(examples, predictions)) | counts)


def predict(spec: TaskSpec, program: str, arguments: list[str]) -> None:
    command = ModelCommand(program, spec.flags["predict"].__doc__, spec.flags["predict"])
    command.add_argument("--out", type=Path, required=True, metavar="FILE", help="where to write")
    options = command.parse(arguments)
    predictor: Predictor = pkgutil.resolve_name(spec.predictor)
    write = predictor.write
    assert write, f"the task {spec.name} has flags for predict, but no Predictor.write"
    inputs = [value for flag, value in vars(options).items() if flag not in ("out", "images")]
    prepare_destination(options.out, predictor.suffixes, [*inputs, *(options.shards or [])])
    with command.running(predictor.model_class) as (_, model, images, ranks):
        examples = predictor.read(model, images, options, False)
        predictions, counts = _predict(predictor, model, examples, options, ranks)
        written = ranks.on_main(lambda: write(examples, predictions, options.out))
        counts = {"rows": len(examples), **counts, **(written or {})}
        # The counts are a result of their own only where rows may have been left empty.
        if ranks.is_main and (options.json or "rows_without_result" in counts):
            print_result(counts, options.json)
        else:
            log.info("wrote %s: %s", options.out, ", ".join(f"{key} {counts[key]}" for key in counts))


def ask(spec: TaskSpec, program: str, arguments: list[str]) -> None:
    parser = Parser(program, spec.flags["ask"].__doc__)
    parser.add_argument("model", type=Path, help="a fine-tuned model, such as RUN/model")
    parser.add_argument("photograph", type=Path, help="an image file")
    spec.flags["ask"](parser)
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    if options.get("picture"):
        prepare_destination(options.picture, PICTURE_SUFFIXES, [options.photograph])

    predictor: Predictor = pkgutil.resolve_name(spec.predictor)
    assert predictor.ask, f"the task {spec.name} has flags for ask, but no Predictor.ask"
    model = predictor.model_class.from_pretrained(options.model, extractor_weights=options.weights)
    result = predictor.ask(model, options)
    if isinstance(result, Mapping):
        print_result(result, options.json)
    elif options.json:
        print(to_json(result))
    else:
        print("\n".join(f"{share:6.1%}  {printable(text)}" for text, share in map(dict.values, result)))


GENERIC_COMMANDS = {"evaluate": evaluate, "predict": predict, "ask": ask}


def percent(name: str, hits: ArrayLike, chance: ArrayLike, images: ArrayLike | None = None) -> Metrics:
    """An `accuracy` with its chance level and its 95% interval, in percent and to two decimals."""
    metrics = accuracy(name, hits, chance, images, scale=100)
    return {key: np.round(value, 2).tolist() for key, value in metrics.items()}


def print_metrics(metrics: Metrics, as_json: bool) -> None:
    print_result(metrics if as_json else _in_brief(metrics), as_json)


def _in_brief(metrics: Metrics) -> Metrics:
    """Fit VQA's metrics to a terminal: without the 65 question types, and each answer type on one line."""
    brief = {key: value for key, value in metrics.items() if not key.startswith("per_question_type")}
    for suffix in ("_chance", "_interval"):
        for name, value in brief.pop(f"per_answer_type{suffix}", {}).items():
            brief["per_answer_type"] = brief["per_answer_type"] | {name + suffix: value}
    return brief


def save_picture(image: Image.Image, path: Path) -> None:
    """Write the file of --picture."""
    with writing(path), atomic_write(path) as temporary:
        image.save(temporary, Image.registered_extensions()[path.suffix.lower()])


def _predict(
    predictor: Predictor, model: Any, examples: Any, options: Namespace, ranks: "Ranks"
) -> tuple[Any, Metrics]:
    """Return the predictions, and the count of texts that were cut."""
    import torch

    from pretrain.common.tensors import require_finite

    batch_size, counts = options.batch_size, {}
    if isinstance(examples, ExampleBatches):
        batch_size = max(1, batch_size // examples.pairs_per_example)
        counts["cut_texts"] = ranks.on_main(lambda: model.report_cut(examples.texts))
        if options.get("shuffle_images"):
            examples.shuffle_images()
    workers = 0 if options.get("images") else None  # an extractor cannot be forked
    with torch.no_grad():
        predictions = predictor.predict(model, examples, ranks, batch_size, workers)
    return require_finite(predictions) if torch.is_tensor(predictions) else predictions, counts
