"""Multiple choice as a task: its training run, and its `Predictor`."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jsonargparse import Namespace
from torch import Tensor

from finetune.commands import Metrics, Predictor, percent
from finetune.data import Examples, find_examples, fingerprint, split_examples
from finetune.model import ABSENT, is_hit
from finetune.training import ChoiceLoss, add_validation, choice_term, examples_task
from finetune.vcr.data import VcrBatch, VcrBatches
from finetune.vcr.files import Question, read_questions
from finetune.vcr.model import VcrModel
from finetune.vcr.spec import VcrData, VcrRecipe
from pretrain.common.migrations import refuse
from pretrain.corpora.rows import TableOptions
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task, Term
from pretrain.inference.loop import map_examples
from pretrain.inference.outputs import write_table
from pretrain.recipes.start import start_model
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_LOSSES = ("answer", "rationale")


def vcr_task(recipe: VcrRecipe, run: Run) -> Task:
    data, options = recipe.data, TableOptions.of(recipe.data)
    shards = data.open(run.folder)
    objects = _open_objects(data, shards)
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
    batches = VcrBatches(shards, objects, model.packer, training, recipe.train.seed)
    held = VcrBatches(shards, objects, model.packer, _drop_untrained_rationales(validation, model))
    losses = partial(vcr_losses, loss=recipe.loss)
    task = examples_task(recipe, run, model, batches, losses, _LOSSES[: batches.shape[0]], fixed_shapes=True)
    task.adjustable = [*task.adjustable, "head.sees_objects"]
    task.fingerprints |= {
        "data.object_shards": objects.fingerprint if objects else "",
        "data.questions": _fingerprint(training, batches),
        "data.validation_questions": _fingerprint(validation, held),
    }
    add_validation(task, recipe, PREDICTOR, held, "q_ar" if held.rationales else "q_a")
    return task


def vcr_losses(model: Forward, batch: VcrBatch, *, loss: ChoiceLoss) -> dict[str, Term]:
    groups = zip(_LOSSES, _choice_scores(model, batch).unbind(1), batch.targets.unbind(1), strict=False)
    return {name: choice_term(scores, targets, loss) for name, scores, targets in groups}


def read(model: VcrModel, shards: Shards, options: Namespace, labelled: bool) -> VcrBatches:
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
    examples = _drop_untrained_rationales(examples, model)
    return VcrBatches(shards, objects, model.packer, examples, labelled=labelled)


def predict(
    model: Forward, batches: VcrBatches, ranks: Ranks, batch_size: int, workers: int | None
) -> Tensor:
    """The score of every choice, [questions, G, K]."""
    rows = map_examples(
        lambda batch: _choice_scores(model, batch).flatten(1), batches, ranks, batch_size, workers
    )
    return rows.unflatten(1, batches.shape)


def ask(model: VcrModel, options: Namespace) -> list[Metrics]:
    shares = model.choose(options.photograph, options.question, options.choices, answer=options.answer)
    return [{"choice": choice, "probability": share} for choice, share in shares.items()]


def score(batches: VcrBatches, scores: Tensor) -> Metrics:
    """Compute Q→A, QA→R given the true answer, and Q→AR, which needs both right, in percent."""
    questions, images = batches.items, batches.examples.originals
    labels = torch.tensor([(each.answer, each.rationale or 0) for each in questions])
    answered, explained = (
        is_hit(scores[:, group], labels[:, group, None] == torch.arange(scores.shape[2])).numpy()
        for group in (0, -1)
    )
    answers, rationales = np.array([(len(each.answers), len(each.rationales)) for each in questions]).T
    metrics = percent("q_a", answered, 1 / answers, images)
    if (rows := np.flatnonzero(rationales)).size:
        chances = 1 / rationales[rows]
        metrics |= percent("qa_r", explained[rows], chances, images[rows])
        metrics |= percent("q_ar", (answered & explained)[rows], chances / answers[rows], images[rows])
    return metrics | {"questions": len(questions)}


def write(batches: VcrBatches, scores: Tensor, path: Path) -> None:
    """Write the leaderboard's table of each choice's probability. An absent choice is empty."""
    answers, rationales = range(batches.answers), range(batches.rationales)
    cells = {f"answer_{i}": (0, i) for i in answers}
    cells |= {f"rationale_conditioned_on_a{i}_{j}": (1 + i, j) for i in answers for j in rationales}
    shares = scores.softmax(2).masked_fill(scores == ABSENT, -1).tolist()
    rows = (
        [question.id, *(None if own[g][k] < 0 else float(f"{own[g][k]:.8g}") for g, k in cells.values())]
        for question, own in zip(batches.items, shares, strict=True)
    )
    write_table(path, ["annot_id", *cells], rows)


PREDICTOR = Predictor(VcrModel, read, predict, score, write, ask)


def _open_objects(settings: VcrData | Namespace, like: Shards) -> Shards | None:
    folders, allow_other = settings.object_shards, settings.allow_other_extractor
    return Shards(folders, like, allow_other_extractor=allow_other) if folders else None


def _choice_scores(model: Forward, batch: VcrBatch) -> Tensor:
    """Score [B, G, K] choices: the first group by the head for answers, the others by that for rationales."""
    both = model(batch.pairs).view(*batch.present.shape, 2)
    return torch.cat([both[:, :1, :, 0], both[:, 1:, :, 1]], 1).masked_fill(~batch.present, ABSENT)


def _drop_untrained_rationales(examples: Examples[Question], model: VcrModel) -> Examples[Question]:
    if model.knows_rationales or not any(question.rationales for question in examples.items):
        return examples
    log.warning("the rationales are left out, as the model's training questions have none")
    return replace(examples, items=[replace(question, rationales=[]) for question in examples.items])


def _check_no_tags(examples: Examples[Question], objects_flag: str, flag: str) -> None:
    if tagged := next((question for question in examples.items if question.has_tags), None):
        refuse(
            f"{tagged.place}: tags objects, whose boxes the model will not see; give {objects_flag}, made"
            f" with `vil-pretrain shard --boxes`, or pass {flag}"
        )


def _fingerprint(examples: Examples[Question], batches: VcrBatches) -> str:
    return fingerprint(
        [
            (q.text, q.answers, q.rationales, q.answer, q.rationale, image, batches.object_images[image])
            for q, image in zip(examples.items, examples.images.tolist(), strict=True)
        ]
    )
