"""Multiple choice as a task: its training run, and its `Predictor`."""

import logging
from typing import Any

from jsonargparse import Namespace

from finetune.data import Examples, find_examples, fingerprint, split_examples
from finetune.predictor import Predictor
from finetune.training import choice_term, examples_task
from finetune.vcr.data import VcrBatch, VcrBatches, choice_scores
from finetune.vcr.files import Question, read_questions
from finetune.vcr.model import VcrModel
from finetune.vcr.spec import VcrData, VcrRecipe
from pretrain.common.accuracy import Metrics
from pretrain.common.migrations import refuse
from pretrain.corpora.rows import TableOptions
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task, Term
from pretrain.recipes.start import start_model
from pretrain.shards.reader import Shards
from pretrain.shards.storage.cache import ShardCache

log = logging.getLogger(__name__)


def vcr_task(recipe: VcrRecipe, run: Run) -> Task:
    data, options = recipe.data, TableOptions.of(recipe.data)
    shards = data.open(run.folder)
    objects = _open_objects(data, shards, data.new_cache())
    files, validation_files = (
        [(path, read_questions(path, options, labelled=True)) for path in paths]
        for paths in (data.questions, data.validation_questions)
    )
    training, validation, _ = split_examples(data, shards, files, validation_files)
    has_objects = bool(objects or shards.extractor.given_boxes)
    if not (has_objects or data.allow_unsuitable_regions):
        _check_no_tags(training, "--data.object_shards", "--data.allow_unsuitable_regions true")
    explained = sum(bool(question.rationales) for question in training.items)
    log.info(f"{len(training):,} questions, {explained:,} with rationales")

    head: dict[str, Any] = {"knows_rationales": explained > 0, "sees_objects": has_objects}
    model = start_model(VcrModel, recipe, run, shards.extractor, head_dropout=recipe.head_dropout, **head)
    batches = VcrBatches(shards, objects, model, training, recipe.train.seed)
    held = VcrBatches(shards, objects, model, validation)
    names = ["answer", "rationale"] if batches.rationales else ["answer"]

    def losses(forward: Forward, batch: VcrBatch) -> dict[str, Term]:
        groups = zip(names, choice_scores(forward, batch).unbind(1), batch.targets.unbind(1), strict=True)
        return {name: choice_term(scores, targets, recipe.loss) for name, scores, targets in groups}

    maximised = "q_ar" if held.rationales else "q_a"
    task = examples_task(recipe, run, model, batches, held, losses, names, maximised)
    task.fixed_shapes = True
    task.adjustable = [*task.adjustable, "head.sees_objects"]
    task.fingerprints |= {
        "data.object_shards": objects.fingerprint if objects else "",
        "data.questions": _fingerprint(training, batches),
        "data.validation_questions": _fingerprint(validation, held),
    }
    return task


class VcrPredictor(Predictor):
    """Multiple choice's part in `evaluate`, `predict` and `ask`."""

    model_class = VcrModel

    def read(self, shards: Shards, labelled: bool) -> VcrBatches:
        model, options = self.model, self.options
        objects = _open_objects(options, shards)
        questions = read_questions(options.questions, TableOptions.of(options), labelled=labelled)
        examples = find_examples(questions, shards, options.questions, options.split, labelled)
        has_objects, flag = bool(objects or shards.extractor.given_boxes), "--allow_unsuitable_regions"
        if not options.allow_unsuitable_regions:
            if model.sees_objects not in (None, has_objects):
                had, advice = ("with", "give") if model.sees_objects else ("without", "leave out")
                refuse(
                    f"{options.model}: was trained {had} the boxes of the tagged objects;"
                    f" {advice} --object_shards and shards made with --boxes, or pass {flag}"
                )
            if model.sees_objects is None and not has_objects:
                _check_no_tags(examples, "--object_shards", flag)
        return VcrBatches(shards, objects, model, examples)

    def ask(self) -> list[Metrics]:
        model, options = self.model, self.options
        shares = model.choose(options.photograph, options.question, options.choices, answer=options.answer)
        return [{"choice": choice, "probability": share} for choice, share in shares.items()]


def _open_objects(
    settings: VcrData | Namespace, like: Shards, cache: ShardCache | None = None
) -> Shards | None:
    folders, allow_other = settings.object_shards, settings.allow_other_extractor
    return Shards(folders, like, cache=cache, allow_other_extractor=allow_other) if folders else None


def _check_no_tags(examples: Examples[Question], objects_flag: str, flag: str) -> None:
    if tagged := next((question for question in examples.items if question.has_tags), None):
        refuse(
            f"{tagged.place}: tags objects, whose boxes the model will not see; give {objects_flag}, made"
            f" with `vil-pretrain shard --boxes`, or pass {flag}"
        )


def _fingerprint(examples: Examples[Question], batches: VcrBatches) -> str:
    entries = []
    for question, image in zip(examples.items, examples.images.tolist(), strict=True):
        texts = question.text, question.answers, question.rationales
        entries.append((*texts, question.answer, question.rationale, image, batches.object_images[image]))
    return fingerprint(entries)
