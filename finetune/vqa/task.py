"""A training run of VQA, with any model and any loss."""

import logging

from finetune.data import Examples, fingerprint, split_examples
from finetune.training import examples_task
from finetune.vqa.answers import answer_list
from finetune.vqa.data import Priors, VqaBatches
from finetune.vqa.joining import annotations_of, read_annotated_files, visual_genome_examples
from finetune.vqa.key_objects import KeyObjects
from finetune.vqa.losses import VqaLosses, answer_priors, question_types
from finetune.vqa.models import model_class
from finetune.vqa.models.words import WordModel
from finetune.vqa.questions import Question
from finetune.vqa.spec import VqaRecipe
from pretrain.common.errors import InputError
from pretrain.corpora.rows import TableOptions
from pretrain.engine.run.folder import Run
from pretrain.engine.task import Task
from pretrain.model.metadata import ERNIE_VIL, read_metadata
from pretrain.recipes.start import start_model
from pretrain.shards.exclusion import exclusion_fingerprints
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


def vqa_task(recipe: VqaRecipe, run: Run) -> Task:
    """Build the task. All that is learnt or counted, the answer list too, comes from training questions."""
    data, options = recipe.data, TableOptions.of(recipe.data)
    shards = data.open(run.folder)
    if recipe.attreg.enabled:
        _check_fit_for_attreg(recipe, shards)
    files = read_annotated_files(data.questions, data.annotations, options)
    validation_files = read_annotated_files(data.validation_questions, data.validation_annotations, options)
    training, validation, excluded = splits = split_examples(data, shards, files, validation_files)
    answers = answer_list(data, annotations_of(training.items), _earlier_answers(recipe, run))
    if data.visual_genome:
        training += visual_genome_examples(data.visual_genome, splits, answers, data.allow_overlap)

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
        model.check_vocabulary(training.texts, earlier)
    batches = VqaBatches(shards, model, training, recipe.train.seed)
    if not (coverage := batches.targets.coverage):
        source = data.answers or run.checkpoint or recipe.branch_from or recipe.init
        raise InputError(f"{source}: holds none of the answers to {data.questions[0]}")
    log.info(f"{len(training):,} questions; the {len(answers):,} answers cover {coverage:.1%} of them")

    losses = VqaLosses(model.packer, recipe.lmh, recipe.attreg)
    task = examples_task(recipe, run, model, batches, VqaBatches(shards, model, validation), losses, [])
    task.fixed_shapes = recipe.architecture == ERNIE_VIL and not recipe.attreg.enabled
    task.weights, task.counters = losses.weights, [*losses.counters, *task.counters]
    task.fingerprints |= exclusion_fingerprints(excluded) | _fingerprints(training, validation, answers)
    if recipe.lmh.enabled:
        types = question_types(training.items)
        batches.priors = Priors(types, answer_priors(types, batches.targets, len(answers)))
        log.info("LMH: the bias comes from %d types of training question", types.max() + 1)
    if recipe.attreg.enabled and data.glove:
        model.packer.check_can_hide_regions("AttReg")
        batches.key_objects = KeyObjects(
            training.items, shards.extractor.class_names, data.glove, recipe.attreg
        )
        task.fingerprints["data.glove"] = batches.key_objects.fingerprint
    return task


def _earlier_answers(recipe: VqaRecipe, run: Run) -> list[str] | None:
    """The list that a resume or a branch keeps, and so does a run from `init` that asks for no new one."""
    init = recipe.init if recipe.data.min_answer_count is None else None
    folder = run.checkpoint or run.branch_point or init
    return read_metadata(folder).head.get("answers") if folder else None


def _fingerprints(
    training: Examples[Question], validation: Examples[Question], answers: list[str]
) -> dict[str, str]:
    """Hash the content, so that files may be moved or saved again between a run's attempts."""

    def questions(examples: Examples[Question]) -> str:
        return fingerprint(examples.texts, examples.images.tolist())

    def annotations(examples: Examples[Question]) -> str:
        entries = annotations_of(examples.items)
        return fingerprint([(entry.answers, entry.question_type, *(entry.scores or ())) for entry in entries])

    return {
        "data.questions": questions(training),
        "data.annotations": annotations(training),
        "data.answers": fingerprint(answers),
        # The best model so far was chosen on these.
        "data.validation_questions": questions(validation) + annotations(validation) if validation else "",
    }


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
