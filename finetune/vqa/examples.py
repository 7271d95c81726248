"""Annotated questions joined to their images in the shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finetune.examples import ImageFinder
from finetune.vqa.questions.files import Annotation, Question, is_table
from finetune.vqa.questions.joining import read_annotated_questions
from pretrain.errors import InputError
from pretrain.model.packing import Indices


@dataclass
class Examples:
    questions: list[Question]
    annotations: list[Annotation]
    images: Indices

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(
            [question for part in parts for question in part.questions],
            [annotation for part in parts for annotation in part.annotations],
            np.concatenate([part.images for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.questions)

    @property
    def texts(self) -> list[str]:
        return [question.question for question in self.questions]

    def where(self, kept: NDArray[np.bool_]) -> Self:
        return type(self)(
            list(compress(self.questions, kept)), list(compress(self.annotations, kept)), self.images[kept]
        )

    def without_images(self, images: Indices) -> Self:
        return self.where(~np.isin(self.images, images))


def read_examples(
    question_files: Sequence[Path], annotation_files: Sequence[Path], finder: ImageFinder, encoding: str
) -> Examples:
    """Tables bring their own answers. The other files pair off in order, or share one annotation file."""
    needing = [path for path in question_files if not is_table(path)]
    if len(annotation_files) > len(needing) or 1 < len(annotation_files) < len(needing):
        raise InputError(
            f"{annotation_files[-1]}: {len(annotation_files)} annotation files do not fit {len(needing)} JSON"
            " question files; give one for each, in the same order, and none for a table"
        )
    partners = dict(zip(needing, [*annotation_files] * len(needing), strict=False))
    parts = []
    for path in question_files:
        questions, annotations = read_annotated_questions(path, partners.get(path), encoding)
        images = finder.find([question.image_id for question in questions], path)
        parts.append(Examples(questions, annotations, images))
    return Examples.joined(parts)
