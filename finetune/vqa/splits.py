"""A run's training and validation examples, and the answers that it chooses from."""

import logging
from dataclasses import dataclass

import numpy as np

from finetune.examples import ImageFinder, fingerprint
from finetune.training import training_and_held, warn_of_repeats
from finetune.vqa.answers import frequent_answers
from finetune.vqa.examples import Examples, read_examples
from finetune.vqa.normalise import answer_key, normalise
from finetune.vqa.spec import DEFAULT_MIN_ANSWER_COUNT, VqaData
from finetune.vqa.visual_genome import read_visual_genome
from pretrain.common.errors import InputError, first_few
from pretrain.corpora.answer_lists import read_answers
from pretrain.corpora.columns import TableOptions
from pretrain.model.packing import Indices
from pretrain.shards.exclusion import exclusion_fingerprints
from pretrain.shards.reader import Shards

log = logging.getLogger(__name__)


@dataclass
class Splits:
    training: Examples
    validation: Examples | None
    answers: list[str]
    excluded_images: Indices


def read_splits(data: VqaData, shards: Shards, kept_answers: list[str] | None) -> Splits:
    """Everything that is learnt or counted, the answer list included, comes from `training` alone."""
    finder, options = ImageFinder(shards), TableOptions.of(data)
    asked = read_examples(data.questions, data.annotations, finder, options)
    excluded = data.excluded(shards)
    kept, held = training_and_held(asked.images, excluded, data.hold_out, "questions", data.questions[0])
    training, validation = asked.at(kept), asked.at(held) if data.hold_out else None
    if data.validation_questions:
        validation = read_examples(data.validation_questions, data.validation_annotations, finder, options)
        parts = (zip(part.images.tolist(), part.texts, strict=True) for part in (training, validation))
        warn_of_repeats(shards, "question", *parts)
    answers = _answer_list(data, training, kept_answers)
    _warn_of_other_forms(training, answers)

    if data.visual_genome:
        further = read_visual_genome(data.visual_genome, _coco_images(finder, asked), answers)
        barred = np.union1d(excluded, validation.images) if validation else excluded
        further = further.at(np.flatnonzero(~np.isin(further.images, _with_copies(barred, finder))))
        if strangers := len(np.setdiff1d(further.images, training.images)):
            log.warning(
                f"Visual Genome adds {strangers:,} images that no training question is about;"
                " if you will evaluate on any of them, name its questions in --data.exclude"
            )
        log.info(f"Visual Genome adds {len(further):,} questions outside validation and excluded images")
        training = Examples.joined([training, further])
    return Splits(training, validation, answers, excluded)


def _answer_list(data: VqaData, training: Examples, kept: list[str] | None) -> list[str]:
    if data.answers:
        listed = _one_spelling_each(read_answers(data.answers))
        return kept if kept and _one_spelling_each(kept) == listed else listed
    if kept:
        return kept
    min_count = data.min_answer_count or DEFAULT_MIN_ANSWER_COUNT
    if answers := frequent_answers(training.annotations, min_count):
        return answers
    source = (data.annotations or data.questions)[0]
    raise InputError(f"{source}: no answer occurs {min_count} times; lower --data.min_answer_count")


def _one_spelling_each(answers: list[str]) -> list[str]:
    first: dict[str, str] = {}
    return [answer for answer in answers if first.setdefault(answer_key(answer), answer) == answer]


def _warn_of_other_forms(training: Examples, answers: list[str]) -> None:
    keys, forms = set(map(answer_key, answers)), {normalise(answer): answer for answer in answers}
    lone = dict.fromkeys(entry.answers[0] for entry in training.annotations if len(entry.answers) == 1)
    if respelt := [each for each in lone if answer_key(each) not in keys and normalise(each) in forms]:
        log.warning(
            "the answer list has some answers only in another form, which is taught, but is wrong in an"
            f" exact match: {first_few([f'{each!r} as {forms[normalise(each)]!r}' for each in respelt])}"
        )


def _coco_images(finder: ImageFinder, asked: Examples) -> dict[int, int]:
    """Imported features may not say that their ids are COCO's. VQA's questions, which name them so, do."""
    records = finder.lookup.records
    numbered = reversed(list(enumerate(records)))  # of two copies the first wins, as it does for questions
    known = {record.coco_id: number for number, record in numbered if record.coco_id is not None}
    return known | {
        question.image_id: image
        for question, image in zip(asked.questions, asked.images.tolist(), strict=True)
        if isinstance(question.image_id, int) and records[image].coco_id is None
    }


def _with_copies(images: Indices, finder: ImageFinder) -> Indices:
    """Two shard sets may each hold the same COCO image."""
    coco_ids = np.array(
        [-1 if record.coco_id is None else record.coco_id for record in finder.lookup.records]
    )
    return np.union1d(images, np.flatnonzero(np.isin(coco_ids, coco_ids[images]) & (coco_ids >= 0)))


def fingerprints_of(splits: Splits) -> dict[str, str]:
    """Of the content, so that files may be moved or saved again between a run's attempts."""

    def questions(examples: Examples) -> str:
        return fingerprint(examples.texts, examples.images.tolist())

    def annotations(examples: Examples) -> str:
        return fingerprint(
            [(entry.answers, entry.question_type, *(entry.scores or ())) for entry in examples.annotations]
        )

    validation = splits.validation
    return {
        **exclusion_fingerprints(splits.excluded_images),
        "data.questions": questions(splits.training),
        "data.annotations": annotations(splits.training),
        "data.answers": fingerprint(splits.answers),
        # The best model so far was chosen on these.
        "data.validation_questions": questions(validation) + annotations(validation) if validation else "",
    }
