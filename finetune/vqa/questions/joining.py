"""How files of questions, annotations and results are joined by question id."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from finetune.vqa.questions.files import annotations_in, questions_in, results_in
from finetune.vqa.questions.records import Annotation, Question, Result
from pretrain.common.errors import InputError, first_few
from pretrain.corpora.columns import TableOptions
from pretrain.corpora.names import same_image
from pretrain.corpora.records import whole_number

Entry = TypeVar("Entry", Question, Annotation, Result)
Annotated = tuple[list[Question], list[Annotation]]
"""Two lists in step with each other."""

_PLAIN = TableOptions()


def _by_id(path: Path, entries: Iterable[Entry]) -> dict[str, Entry]:
    """`5`, `"5"` and `5.0` are one id, and `"05"` is another."""
    by_id: dict[str, Entry] = {}
    for number, entry in enumerate(entries):
        if by_id.setdefault(whole_number(str(entry.question_id)), entry) is not entry:
            raise InputError(f"{path}: entry {number} repeats question_id {entry.question_id!r}")
    if not by_id:
        raise InputError(f"{path}: holds no entries")
    return by_id


def _partners(path: Path, entries: Mapping[str, Entry], wanted: Iterable[str], source: Path) -> list[Entry]:
    if missing := [key for key in wanted if key not in entries]:
        raise InputError(f"{path}: lacks {len(missing)} of the questions in {source}: {first_few(missing)}")
    return [entries[key] for key in wanted]


def read_questions(path: Path, options: TableOptions = _PLAIN) -> list[Question]:
    return list(_by_id(path, questions_in(path, options, with_answers=False)[0]).values())


def read_annotated_questions(
    path: Path, annotations_path: Path | None, options: TableOptions = _PLAIN
) -> Annotated:
    return read_annotated_files([path], [annotations_path] if annotations_path else [], options)[0]


def read_annotated_files(
    question_files: Sequence[Path], annotation_files: Sequence[Path], options: TableOptions
) -> list[Annotated]:
    """Files without answers of their own pair off with the annotation files in order, or share one."""
    all_paired = len(annotation_files) == len(question_files)
    parts = [questions_in(path, options, with_answers=not all_paired) for path in question_files]
    needing = sum(not annotations for _, annotations in parts)
    if len(annotation_files) > needing or 1 < len(annotation_files) < needing:
        raise InputError(
            f"{annotation_files[-1]}: {len(annotation_files)} annotation files do not fit {needing} question"
            " files; give one for each that has no answers of its own, in the same order"
        )
    partners = iter([*annotation_files] * needing)
    for path, (questions, annotations) in zip(question_files, parts, strict=True):
        asked = _by_id(path, questions)
        if not annotations:
            annotations += _annotations_of(asked, path, next(partners, None), options)
    return parts


def _annotations_of(
    asked: Mapping[str, Question], path: Path, annotations_path: Path | None, options: TableOptions
) -> list[Annotation]:
    if annotations_path is None:
        raise InputError(
            f"{path}: its questions have no annotations; name their file too,"
            " or the answers' column with --answer_column (in a recipe, data.answer_column)"
        )
    annotations = _by_id(annotations_path, annotations_in(annotations_path, options))
    joined = _partners(annotations_path, annotations, asked, path)
    for question, annotation in zip(asked.values(), joined, strict=True):
        theirs, ours = annotation.image_id, question.image_id
        if theirs is not None and theirs != ours and not same_image(theirs, ours):
            raise InputError(
                f"{annotations_path}: question_id {question.question_id!r} is about image {theirs},"
                f" but in {path} about {ours}; the two files do not belong together"
            )
    return joined


def read_annotated_results(
    path: Path, annotations_path: Path, options: TableOptions = _PLAIN
) -> list[tuple[str, Annotation]]:
    """Each predicted answer with its annotation. As officially, both files must hold the same questions."""
    results = _by_id(path, results_in(path))
    annotations = _by_id(annotations_path, annotations_in(annotations_path, options))
    _partners(path, results, annotations, annotations_path)
    joined = _partners(annotations_path, annotations, results, path)
    return [(result.answer, annotation) for result, annotation in zip(results.values(), joined, strict=True)]
