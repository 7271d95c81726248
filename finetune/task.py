"""VQA, as a task for the engine."""

import hashlib
import json
import logging
from functools import partial

import torch

from finetune.answers import frequent_answers, read_answers, soft_targets
from finetune.batches import VqaBatches, find_images
from finetune.losses import vqa_losses
from finetune.model import VqaModel
from finetune.questions import Annotation, read_annotated_questions
from finetune.recipes.schema import VqaData, VqaRecipe
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.run import Run
from pretrain.engine.task import Task
from pretrain.engine.totals import evaluate
from pretrain.errors import InputError
from pretrain.files import sha256_of
from pretrain.model.start import start_model
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def vqa_task(recipe: VqaRecipe, run: Run) -> Task:
    data, train = recipe.data, recipe.train
    shards = Shards(data.shards)
    questions, annotations = read_annotated_questions(data.questions, data.annotations)
    images = find_images(questions, data.questions, shards)
    answers = _answer_list(data, annotations)
    targets = soft_targets(annotations, answers)
    if not targets.coverage:
        raise InputError(f"{data.answers}: holds none of the answers in {data.annotations}")

    torch.manual_seed(train.seed)
    model = start_model(
        VqaModel,
        recipe.model,
        shards.extractor,
        checkpoint=run.checkpoint,
        init=recipe.init,
        allow_other_extractor=data.allow_other_extractor,
        answers=answers,
        head_dropout=recipe.head_dropout,
    )
    batches_of = partial(VqaBatches, shards, model.tokenizer, model.config)
    task = Task(
        module=model,
        batches=batches_of([question.question for question in questions], images, targets, train.seed),
        losses=vqa_losses,
        weights={"answer": 1.0},
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, len(questions) / train.batch_size),
        fingerprints={
            "data.shards": shards.fingerprint,
            "data.questions": sha256_of(data.questions),
            "data.annotations": sha256_of(data.annotations),
            "data.answers": hashlib.sha256(json.dumps(answers).encode()).hexdigest(),
        },
        describe=model.describe,
    )
    if data.validation_questions and data.validation_annotations:
        held_out, truth = read_annotated_questions(data.validation_questions, data.validation_annotations)
        task.validate = partial(
            evaluate,
            source=batches_of(
                [question.question for question in held_out],
                find_images(held_out, data.validation_questions, shards),
                soft_targets(truth, answers),
            ),
            losses=task.losses,
            weights=task.weights,
            micro_batch_size=train.micro_batch_size,
            workers=train.workers,
        )
    log.info(
        f"{len(questions):,} questions; the {len(answers):,} answers cover {targets.coverage:.1%} of them"
    )
    return task


def _answer_list(data: VqaData, annotations: list[Annotation]) -> list[str]:
    if data.answers:
        return read_answers(data.answers)
    if answers := frequent_answers(annotations, data.min_answer_count):
        return answers
    raise InputError(
        f"{data.annotations}: no answer occurs {data.min_answer_count} times; lower --data.min_answer_count"
    )
