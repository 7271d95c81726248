"""Annotated questions joined to their images in the shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from finetune.examples import ImageFinder
from finetune.vqa.questions.joining import read_annotated_files
from finetune.vqa.questions.records import Annotation, Question
from pretrain.corpora.columns import TableOptions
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

    def at(self, numbers: Indices) -> Self:
        return type(self)(
            [self.questions[n] for n in numbers], [self.annotations[n] for n in numbers], self.images[numbers]
        )


def read_examples(
    question_files: Sequence[Path],
    annotation_files: Sequence[Path],
    finder: ImageFinder,
    options: TableOptions,
) -> Examples:
    parts = read_annotated_files(question_files, annotation_files, options)
    return Examples.joined(
        [
            Examples(questions, annotations, finder.find([question.image_id for question in questions], path))
            for path, (questions, annotations) in zip(question_files, parts, strict=True)
        ]
    )
