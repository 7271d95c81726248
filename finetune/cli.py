"""The vil-finetune command, with the one `evaluate`, `predict` and `ask`, which serve every task.

torch is imported only once the flags are parsed, so that --help is quick.
"""

import logging
import os
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from finetune.tasks import TASKS, AddFlags, TaskSpec, installed_tasks
from pretrain.commands.flags import add_model_and_shards
from pretrain.commands.train import train
from pretrain.common import plugins
from pretrain.common.accuracy import Metrics
from pretrain.common.commandline import Main, Parser, UsageError, dispatch, print_result
from pretrain.common.errors import InputError
from pretrain.common.files import to_json
from pretrain.corpora.rows import add_table_flags
from pretrain.inference.outputs import PICTURE_SUFFIXES, prepare_destination
from pretrain.model.metadata import read_metadata
from sgparse.safe_text import printable

if TYPE_CHECKING:
    from pretrain.engine.ranks import Ranks
    from pretrain.model.stored import StoredModel

log = logging.getLogger(__name__)

COMMANDS = {
    "train": "fine-tune for the task that the recipe names, or resume",
    "evaluate": "score a fine-tuned model of any task",
    "predict": "write a model's predictions for a file of examples",
    "ask": "put one question or phrase about an image to a model",
    "score": "VQA: the official accuracy of a file of answers",
    "faithfulness": "VQA: the accuracy with only the most or least attended regions",
}
_EPILOG = "The flags of evaluate, predict and ask depend on the model's task: give MODEL before --help."


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("vil-finetune", COMMANDS, _find_command, arguments, _EPILOG)


def _find_command(command: str, arguments: list[str]) -> Main:
    if command == "train":
        return partial(train, installed_tasks(), "Fine-tune a model.")
    if command == "score":  # it takes no model
        return pkgutil.resolve_name("finetune.vqa.commands:score")
    return partial(_run_on_model, command)


def _run_on_model(command: str, program: str, arguments: list[str]) -> None:
    """Run `command` for the task of the model in `arguments`. Without one, as for --help, that is VQA."""
    folder = _model_among(arguments)
    task = read_metadata(folder).kind if folder else next(iter(TASKS))
    if task == "pretraining":
        raise InputError(
            f"{folder}: is a pretraining model, and has no trained answer head or other task's head;"
            " fine-tune it with `vil-finetune train --init`, or score it with `vil-pretrain evaluate`"
        )
    spec = plugins.load("task", task, installed_tasks(), folder)
    if command not in (offered := [*spec.flags, *spec.commands]):
        listed = ", ".join(offered) or "none"
        raise InputError(f"{folder}: is a {task} model, which has no `{command}` (its commands: {listed})")
    try:
        if command in spec.commands:
            pkgutil.resolve_name(spec.commands[command])(program, arguments)
        else:
            {"evaluate": _evaluate, "predict": _predict, "ask": _ask}[command](spec, program, arguments)
    except UsageError as error:  # the flags may well be right for the model that the user meant
        raise UsageError(f"{folder} is a {task} model: {error}") if folder else error from None


def _model_among(arguments: list[str]) -> Path | None:
    """Find the model's folder. It may follow flags, whose number of values only the task knows."""
    if arguments and not arguments[0].startswith("-"):
        return Path(arguments[0])
    for before, argument in pairwise(arguments):
        if before != "--weights" and os.path.isfile(f"{argument}/config.json"):  # noqa: PTH113
            return Path(argument)
    return None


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


def _evaluate(spec: TaskSpec, program: str, arguments: list[str]) -> None:
    command = ModelCommand(program, spec.flags["evaluate"].__doc__, spec.flags["evaluate"])
    command.parse(arguments)
    predictor = pkgutil.resolve_name(spec.predictor)
    with command.running(predictor.model_class) as (options, model, shards, ranks):
        command.report(predictor(model, options).evaluate(shards, ranks))


def _predict(spec: TaskSpec, program: str, arguments: list[str]) -> None:
    command = ModelCommand(program, spec.flags["predict"].__doc__, spec.flags["predict"])
    command.add_argument("--out", type=Path, required=True, metavar="FILE", help="where to write")
    options = command.parse(arguments)
    predictor = pkgutil.resolve_name(spec.predictor)
    inputs = [value for flag, value in vars(options).items() if flag not in ("out", "images")]
    prepare_destination(options.out, predictor.suffixes, [*inputs, *(options.shards or [])])
    with command.running(predictor.model_class) as (_, model, images, ranks):
        counts = predictor(model, options).predict(images, ranks)
        # The counts are a result of their own only where rows may have been left empty.
        if ranks.is_main and (options.json or "rows_without_result" in counts):
            print_result(counts, options.json)
        else:
            log.info("wrote %s: %s", options.out, ", ".join(f"{key} {counts[key]}" for key in counts))


def _ask(spec: TaskSpec, program: str, arguments: list[str]) -> None:
    parser = Parser(program, spec.flags["ask"].__doc__)
    parser.add_argument("model", type=Path, help="a fine-tuned model, such as RUN/model")
    parser.add_argument("photograph", type=Path, help="an image file")
    spec.flags["ask"](parser)
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)
    if options.get("picture"):
        prepare_destination(options.picture, PICTURE_SUFFIXES, [options.photograph])

    predictor = pkgutil.resolve_name(spec.predictor)
    model = predictor.model_class.from_pretrained(options.model, extractor_weights=options.weights)
    result = predictor(model, options).ask()
    if isinstance(result, Mapping):
        print_result(result, options.json)
    elif options.json:
        print(to_json(result))
    else:
        print("\n".join(f"{share:6.1%}  {printable(text)}" for text, share in map(dict.values, result)))


def print_metrics(metrics: Metrics, as_json: bool) -> None:
    print_result(metrics if as_json else _in_brief(metrics), as_json)


def _in_brief(metrics: Metrics) -> Metrics:
    """Fit VQA's metrics to a terminal: without the 65 question types, and each answer type on one line."""
    brief = {key: value for key, value in metrics.items() if not key.startswith("per_question_type")}
    for suffix in ("_chance", "_interval"):
        for name, value in brief.pop(f"per_answer_type{suffix}", {}).items():
            brief["per_answer_type"] = brief["per_answer_type"] | {name + suffix: value}
    return brief
