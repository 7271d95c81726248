"""What every layout of questions, annotations and results is read into."""

from dataclasses import dataclass

QuestionId = int | str
"""Of the type that its file gives it."""


@dataclass(slots=True)
class Question:
    question_id: QuestionId
    image_id: int | str
    question: str


@dataclass(slots=True)
class Annotation:
    question_id: QuestionId
    answers: list[str]
    """One for each person who was asked."""
    question_type: str | None = None
    answer_type: str | None = None
    image_id: int | str | None = None
    scores: list[float] | None = None
    """What each of `answers` is worth, where the file has that in place of the people's votes."""


@dataclass(slots=True)
class Result:
    question_id: QuestionId
    answer: str
