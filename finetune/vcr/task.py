"""VCR, as a task for the engine."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from finetune.examples import fingerprint
from finetune.training import ChoiceLoss, choice_term, fine_tuning_task, training_and_held, warn_of_repeats
from finetune.vcr.batches import Example, VcrBatch, VcrBatches, drop_untrained_rationales, read_examples
from finetune.vcr.metric import accuracies, all_scores, choice_scores
from finetune.vcr.model import VcrModel
from finetune.vcr.spec import VcrRecipe
from pretrain.corpora.columns import TableOptions
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Forward, Task, Term
from pretrain.objectives.checks import check_cut_texts
from pretrain.recipes.start import start_model
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)

_LOSSES = ("answer", "rationale")


def vcr_task(recipe: VcrRecipe, run: Run) -> Task:
    data, train, options = recipe.data, recipe.train, TableOptions.of(recipe.data)
    shards = data.open(run.folder)
    objects = Shards(data.object_shards, like=shards) if data.object_shards else None
    read = partial(read_examples, options=options, shards=shards, objects=objects, labelled=True)
    examples, excluded = read(data.questions), data.excluded(shards)
    images = np.array([example.image for example in examples])
    kept, held = training_and_held(images, excluded, data.hold_out, "questions", data.questions[0])
    training, validation = ([examples[number] for number in part] for part in (kept, held))
    validation += read(data.validation_questions) if data.validation_questions else []
    warn_if_objects_lack(training, shards, objects, "data.object_shards")
    explained = sum(bool(each.question.rationales) for each in training)
    log.info(f"{len(training):,} questions, {explained:,} with rationales")

    head: dict[str, Any] = {"head_dropout": recipe.head_dropout, "knows_rationales": explained > 0}
    model = start_model(VcrModel, recipe, run, shards.extractor, **head)
    batches = VcrBatches(shards, objects, model.packer, training, train.seed)
    texts = [" ".join([q.text, *q.answers[:1], *q.rationales[:1]]) for q, *_ in training]
    check_cut_texts(texts, model, run, "questions with a choice")
    losses = partial(vcr_losses, loss=recipe.loss)
    task = fine_tuning_task(
        recipe, model, shards, batches, losses, _LOSSES[: batches.shape[0]], fixed_shapes=True
    )
    task.fingerprints |= {
        "data.object_shards": objects.fingerprint if objects else "",
        "data.questions": _content(training),
        "data.validation_questions": _content(validation),
    }
    if validation:
        parts = ([(each.image, each.question.text) for each in part] for part in (training, validation))
        warn_of_repeats(shards, "question", *parts)
        asked = VcrBatches(shards, objects, model.packer, drop_untrained_rationales(validation, model))

        def validate(forward: Forward, ranks: Ranks) -> dict[str, float]:
            return accuracies(all_scores(forward, asked, ranks, train.micro_batch_size, train.workers), asked)

        task.validate, task.maximised = validate, "q_ar" if asked.rationales else "q_a"
    else:
        log.info("no validation questions and no --data.hold_out: the last model is kept")
    return task


def vcr_losses(model: Forward, batch: VcrBatch, *, loss: ChoiceLoss) -> dict[str, Term]:
    groups = zip(_LOSSES, choice_scores(model, batch).unbind(1), batch.targets.unbind(1), strict=False)
    return {name: choice_term(scores, targets, loss) for name, scores, targets in groups}


def warn_if_objects_lack(
    examples: Sequence[Example], shards: Shards, objects: Shards | None, key: str
) -> None:
    if not (objects or shards.extractor.given_boxes) and any(each.question.has_tags for each in examples):
        log.warning(f"the questions tag objects, whose boxes the model will not see without --{key}")


def _content(examples: Sequence[Example]) -> str:
    return fingerprint(
        [(q.text, q.answers, q.rationales, q.answer, q.rationale, *images) for q, *images in examples]
    )
