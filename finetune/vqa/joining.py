"""Joining questions or results to their annotations, and Visual Genome's questions to COCO's images."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from finetune.data import Examples, Splits, in_split, require_labels
from finetune.vqa.metric import Annotation, normalise, trim
from finetune.vqa.questions import ANSWER_ROLES, Question, QuestionFile
from pretrain.common.errors import InputError, first_few
from pretrain.common.files import read_json
from pretrain.common.migrations import is_legacy_run
from pretrain.corpora.layouts.published import read_image_data
from pretrain.corpora.names import same_image
from pretrain.corpora.records import whole_number
from pretrain.corpora.rows import MissingColumns, TableOptions

log = logging.getLogger(__name__)

_ASKED = ("image", "question")
_DEFAULTS = TableOptions()


def read_questions(path: Path, options: TableOptions = _DEFAULTS) -> list[Question]:
    """Read a file's questions without any answers."""
    return list(_by_id(path, QuestionFile(path, options, _ASKED)).values())


def read_annotated_questions(
    path: Path, annotations: Path | None, options: TableOptions = _DEFAULTS
) -> list[Question]:
    return read_annotated_files([path], [annotations] if annotations else [], options)[0][1]


def read_annotated_files(
    question_files: Sequence[Path], annotation_files: Sequence[Path], options: TableOptions
) -> list[tuple[Path, list[Question]]]:
    """Read questions with their answers. Files without any pair off with the annotations, or share one."""
    roles = () if len(annotation_files) == len(question_files) else ANSWER_ROLES
    parts = [(path, _by_id(path, QuestionFile(path, options, _ASKED, roles))) for path in question_files]
    lacking = [(path, own) for path, own in parts if not any(each.annotation for each in own.values())]
    if lacking and not annotation_files:
        raise InputError(
            f"{lacking[0][0]}: its questions have no annotations; name their file too,"
            " or the answers' column with --answer_column (in a recipe, data.answer_column)"
        )
    if len(annotation_files) > len(lacking) or 1 < len(annotation_files) < len(lacking):
        raise InputError(
            f"{annotation_files[-1]}: {len(annotation_files)} annotation files do not fit {len(lacking)}"
            " question files; give one for each that has no answers of its own, in the same order"
        )
    for (path, questions), annotations in zip(lacking, [*annotation_files] * len(lacking), strict=False):
        _annotate(questions, path, annotations, options)
    return [(path, list(questions.values())) for path, questions in parts]


def read_annotated_results(
    path: Path, annotations_path: Path, options: TableOptions = _DEFAULTS, split: str | None = None
) -> tuple[list[str], list[Annotation], list[str]]:
    """Read predicted answers, with their annotations and images. As officially, none may be left over."""
    columns = {role: options.chosen.get(role, ()) for role in (*_ASKED, "question_id")}
    file = QuestionFile(path, TableOptions(chosen=columns), ("prediction",), _ASKED)
    results = _by_id(path, file)
    truth_file, annotations = _read_annotations(annotations_path, options)
    is_same_column = file.columns["prediction"][0] in truth_file.columns.get("answer", ())
    if is_same_column and path.samefile(annotations_path):
        raise InputError(
            f"{path}: its only answers are the predicted ones; give the true ones as --annotations"
        )
    if "question_id" not in file.columns and {*_ASKED} <= file.columns.keys() & truth_file.columns.keys():
        results, annotations = _by_text(results.values()), _by_text(annotations.values())  # in any order

    chosen = {each.split for each in in_split(list(annotations.values()), split, annotations_path)}
    scored = {key: annotation for key, annotation in annotations.items() if annotation.split in chosen}
    if missing := [key for key in scored if key not in results]:
        raise InputError(_lacks(path, missing, annotations_path))
    if missing := [key for key in results if key not in annotations]:
        raise InputError(_lacks(annotations_path, missing, path))
    keys = [key for key in results if key in scored]
    questions = require_labels([scored[key] for key in keys])
    images = [str(question.image) or f"of question {question.id}" for question in questions]
    return [results[key].prediction for key in keys], annotations_of(questions), images


def annotations_of(questions: Iterable[Question]) -> list[Annotation]:
    """The annotations of questions that are all known to have one."""
    return [question.annotation for question in questions if question.annotation]


def _read_annotations(path: Path, options: TableOptions) -> tuple[QuestionFile, dict[str, Question]]:
    def read(role: str) -> tuple[QuestionFile, dict[str, Question]]:
        file = QuestionFile(path, options, (role,), (*_ASKED, *ANSWER_ROLES))
        return file, _by_id(path, file)

    try:
        return read("answer")
    except MissingColumns:
        with suppress(MissingColumns):
            return read("scores")
        raise


def _annotate(
    questions: dict[str, Question], path: Path, annotations_path: Path, options: TableOptions
) -> None:
    _, annotations = _read_annotations(annotations_path, options)
    error = _lacks(annotations_path, [key for key in questions if key not in annotations], path)
    for key, question in questions.items():
        other = annotations.get(key) or replace(question, label_error=error)
        if other.image not in ("", question.image) and not same_image(other.image, question.image):
            raise InputError(
                f"{annotations_path}: question_id {question.id!r} is about image {other.image},"
                f" but in {path} about {question.image}; the two files do not belong together"
            )
        question.annotation, question.label_error = other.annotation, other.label_error
        question.split = question.split or other.split


def _by_id(path: Path, entries: Iterable[Question]) -> dict[str, Question]:
    """Key entries by their ids, of which `5`, `"5"` and `5.0` are one, and `"05"` is another."""
    by_id: dict[str, Question] = {}
    for number, entry in enumerate(entries):
        if by_id.setdefault(whole_number(str(entry.id)), entry) is not entry:
            raise InputError(f"{path}: entry {number} repeats question_id {entry.id!r}")
    if not by_id:
        raise InputError(f"{path}: holds no entries")
    return by_id


def _by_text(entries: Iterable[Question]) -> dict[str, Question]:
    """Key entries by their image and their question, and number any repeats."""
    by_text, counts = dict[str, Question](), Counter[str]()
    for entry in entries:
        key = unicodedata.normalize(
            "NFC", f"{whole_number(str(entry.image))}: {' '.join(entry.text.split())}"
        )
        counts[key] += 1
        by_text[key if counts[key] == 1 else f"{key} ({counts[key]})"] = entry
    return by_text


def _lacks(path: Path, missing: list[str], source: Path) -> str:
    return f"{path}: lacks {len(missing)} of the questions in {source}: {first_few(missing)}"


@dataclass(slots=True)
class _GenomeQuestion:
    qa_id: int
    image_id: int
    question: str
    answer: str


@dataclass(slots=True)
class _GenomeImage:
    qas: list[_GenomeQuestion]


def visual_genome_examples(
    path: Path, splits: Splits[Question], answers: Collection[str], any_image: bool
) -> Examples[Question]:
    """Read Visual Genome's questions about the training images, where the answer is in the list.

    With `any_image`, also those about other images of the shards, outside validation and `data.exclude`.
    """
    training, validation, excluded = splits
    path = path / "question_answers.json" if path.is_dir() else path
    images_file, by_coco_id = path.with_name("image_data.json"), _images_by_coco_id(training + validation)
    images: dict[object, int] = {
        image.id: by_coco_id[image.coco_id]
        for image in read_image_data(images_file).values()
        if image.coco_id in by_coco_id
    }
    if not images:
        raise InputError(f"{images_file}: no coco_id in it is that of an image in the shards")
    # Its answers are written like "Two.", so they are always normalised. Nothing may be left of "A."
    listed = set(map(normalise, answers)) - {""}
    entries = [entry for image in read_json(path, list[_GenomeImage]) for entry in image.qas]
    questions = [
        Question(image=entry.image_id, text=entry.question, id=entry.qa_id, annotation=Annotation([answer]))
        for entry in entries
        if entry.image_id in images and (answer := normalise(trim(entry.answer))) in listed
    ]
    numbers = np.array([images[question.image] for question in questions], np.int64)
    found, barred = Examples(questions, numbers, training.resolver), np.union1d(excluded, validation.images)
    if is_legacy_run():  # it knew copies by their COCO id alone
        coco_ids = {found.resolver.lookup.records[image].coco_id for image in barred}
        is_kept = ~np.isin(numbers, [*barred, *(by_coco_id[each] for each in coco_ids - {None})])
    else:
        is_kept = ~found.are_about(barred) & (any_image | found.are_about(training.images))
    log.info(f"{path}: adds {is_kept.sum():,} of its {len(entries):,} questions")
    return found.where(is_kept)


def _images_by_coco_id(asked: Examples[Question]) -> dict[object, int]:
    """Map COCO ids to images. Imported features may not say that their ids are COCO's; VQA's questions do."""
    records = asked.resolver.lookup.records
    numbered = reversed(list(enumerate(records)))  # of two copies the first wins, as it does for questions
    known: dict[object, int] = {each.coco_id: number for number, each in numbered if each.coco_id is not None}
    return known | {
        question.image: image
        for question, image in zip(asked.items, asked.images.tolist(), strict=True)
        if isinstance(question.image, int) and records[image].coco_id is None
    }
