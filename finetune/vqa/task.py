"""VQA with any model and any loss, as a task for the engine."""

import logging
from functools import partial

from finetune.training import fine_tuning_task
from finetune.vqa.answers import soft_targets
from finetune.vqa.batches import Priors, VqaBatches
from finetune.vqa.inference import validate
from finetune.vqa.key_objects import KeyObjects
from finetune.vqa.lmh import answer_priors, question_types
from finetune.vqa.losses import VqaLosses
from finetune.vqa.models import model_class
from finetune.vqa.models.words import WordModel
from finetune.vqa.spec import VqaRecipe
from finetune.vqa.splits import fingerprints_of, read_splits
from pretrain.common.errors import InputError
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.model.metadata import ERNIE_VIL, read_metadata
from pretrain.objectives.checks import check_cut_texts
from pretrain.recipes.start import start_model
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def vqa_task(recipe: VqaRecipe, run: Run) -> Task:
    data, train = recipe.data, recipe.train
    shards = data.open(run.folder)
    if recipe.attreg.enabled:
        _check_fit_for_attreg(recipe, shards)
    splits = read_splits(data, shards, _kept_answers(recipe, run))
    training, validation, answers = splits.training, splits.validation, splits.answers
    targets = soft_targets(training.annotations, answers)
    if not targets.coverage:
        source = data.answers or run.checkpoint or recipe.branch_from or recipe.init
        raise InputError(f"{source}: holds none of the answers to {data.questions[0]}")
    log.info(
        f"{len(training):,} questions; the {len(answers):,} answers cover {targets.coverage:.1%} of them"
    )

    model = start_model(
        model_class(recipe.architecture),
        recipe,
        run,
        shards.extractor,
        texts=training.texts,
        glove=data.glove,
        answers=answers,
        head_dropout=recipe.head_dropout,
        mixin=recipe.lmh.enabled,
    )
    if isinstance(model, WordModel) and not run.checkpoint and (earlier := run.branch_point or recipe.init):
        model.warn_of_unknown_words(training.texts, earlier)
    check_cut_texts(training.texts, model, run, "questions")
    batches = VqaBatches(shards, model.packer, training.texts, training.images, targets, train.seed)
    fingerprints = fingerprints_of(splits)
    if recipe.lmh.enabled:
        types = question_types(training)
        batches.priors = Priors(types, answer_priors(types, targets, len(answers)))
        log.info("LMH: the bias comes from %d types of training question", types.max() + 1)
    if recipe.attreg.enabled and data.glove:
        model.packer.warn_if_hiding_leaks()
        batches.key_objects = KeyObjects(training, shards.extractor.class_names, data.glove, recipe.attreg)
        fingerprints["data.glove"] = batches.key_objects.fingerprint

    losses = VqaLosses(model.packer, recipe.lmh, recipe.attreg)
    fixed_shapes = recipe.architecture == ERNIE_VIL and not recipe.attreg.enabled
    task = fine_tuning_task(recipe, model, shards, batches, losses, [], fixed_shapes=fixed_shapes)
    task.weights, task.tallies = losses.weights, [*losses.tallies, *task.tallies]
    task.fingerprints |= fingerprints
    if validation:
        truth = soft_targets(validation.annotations, answers)
        task.maximised = "accuracy"
        task.validate = partial(
            validate,
            batches=VqaBatches(shards, model.packer, validation.texts, validation.images, truth),
            annotations=validation.annotations,
            answers=answers,
            batch_size=train.micro_batch_size,
            workers=train.workers,
        )
    else:
        log.info("no validation questions and no --data.hold_out: no early stop, and the last model is kept")
    return task


def _kept_answers(recipe: VqaRecipe, run: Run) -> list[str] | None:
    """A resume and a branch keep their model's list. So does a run from `init` that asks for no new one."""
    if run.checkpoint or recipe.branch_from or (recipe.init and recipe.data.min_answer_count is None):
        folder = run.checkpoint or run.branch_point or recipe.init
        return read_metadata(folder).head.get("answers") if folder else None
    return None


def _check_fit_for_attreg(recipe: VqaRecipe, shards: Shards) -> None:
    if not model_class(recipe.architecture).exposes_attention:
        raise InputError(f"AttReg needs attention over regions, and {recipe.architecture} has none")
    for folder, manifest in zip(shards.folders, shards.manifests, strict=True):
        if manifest.extractor.class_scores == "none" or not manifest.extractor.class_names:
            raise InputError(f"{folder}: its regions have no class names, which AttReg finds key objects by")
        if manifest.extractor.class_names != shards.extractor.class_names:
            raise InputError(
                f"{folder}: has other class names than {shards.folders[0]}; AttReg needs one list"
            )
