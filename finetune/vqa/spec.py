"""The VQA task: every key of its recipes, and its commands' flags."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, make_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt

from finetune.tasks import QuestionsData, TaskSpec, add_examples_flags, add_shuffle_flag
from finetune.vqa.glove import glove_width
from finetune.vqa.models import model_class
from pretrain.common.commandline import Parser, positive_int
from pretrain.model.config import Dropout, ModelConfig
from pretrain.model.metadata import ERNIE_VIL, FREE_KEYS, inherited_config, read_metadata
from pretrain.recipes.schema import ModelRecipe

log = logging.getLogger(__name__)

DEFAULT_MIN_ANSWER_COUNT = 9


@dataclass(kw_only=True)
class VqaData(QuestionsData):
    """The `data` section of a VQA recipe."""

    questions: list[Path]
    """JSON of VQA, VizWiz, GQA, TextVQA, LXMERT or ALBEF, or tables of image, question and answer."""
    annotations: list[Path] = field(default_factory=list)
    """One for each question file that has no answers, in the same order."""
    validation_annotations: list[Path] = field(default_factory=list)
    visual_genome: Path | None = None
    """Visual Genome's question_answers.json, with image_data.json beside it, as further training data."""
    answers: Path | None = None
    """The answer list, one a line, a table or JSON. By default it is built from the annotations."""
    min_answer_count: PositiveInt | None = None
    """A built list takes what is the commonest answer to at least this many questions. Unset, a VQA model
    given as `init` keeps its list, and otherwise it is 9."""
    glove: Path | None = None
    """GloVe's text file: the start of the baselines' word embeddings, and AttReg's measure of nearness."""
    question_id_column: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.validation_annotations and not self.validation_questions:
            raise ValueError("validation_annotations need validation_questions")


@dataclass
class LmhConfig:
    """The learned mixin with its entropy term, against language priors."""

    enabled: bool = False
    """Train in an ensemble with each question type's answer prior, so that the model need not learn it."""
    entropy_weight: NonNegativeFloat = 0.36


@dataclass
class AttRegConfig:
    """Attention regularisation."""

    enabled: bool = False
    """Teach the model that without the key objects that it ignores, no answer holds."""
    weight: NonNegativeFloat = 1.0
    """Lambda. At 0, ignored key objects are only counted."""
    key_objects: PositiveInt = 4
    """M: how many of the regions nearest to the question and its answer are key objects."""
    min_similarity: Annotated[float, Field(ge=0, lt=1)] = 0.6
    """A key object's cosine must exceed this."""
    attended_percent: Annotated[float, Field(gt=0, lt=100)] = 20.0
    """N: the share of an image's regions, by attention, that are not ignored."""
    noun_tagger: str | None = None
    """A spaCy pipeline, such as en_core_web_sm, to compare only nouns. By default every word is compared."""


@dataclass(kw_only=True)
class VqaRecipe(ModelRecipe):
    """The recipe of a VQA run, with any architecture and loss."""

    architecture: str = ERNIE_VIL
    """Decides the keys under `model`; give --recipe with --help to see them."""
    model: Any = None
    data: VqaData
    head_dropout: Dropout = 0.5
    """The dropout before the last layer of the answer head."""
    lmh: LmhConfig = field(default_factory=LmhConfig)
    attreg: AttRegConfig = field(default_factory=AttRegConfig)

    free_keys = ModelRecipe.free_keys | {
        *("data.questions", "data.annotations", "data.answers", "data.visual_genome"),
        *("data.validation_questions", "data.validation_annotations", "data.glove", "data.*_column"),
    }

    def __post_init__(self) -> None:
        if self.attreg.enabled and not self.data.glove:
            raise ValueError("AttReg finds key objects by word vectors; give --data.glove FILE")

    @classmethod
    def schema_for(cls, settings: Mapping[str, Any]) -> type[Self]:
        return _schema_of(_config_type(str(settings.get("architecture", cls.architecture))))

    def resolved(self, flags: Collection[str]) -> Self:
        if not (folder := self.earlier_model):
            if self.data.glove and hasattr(self.model, "word_width"):
                return replace(self, model=replace(self.model, word_width=glove_width(self.data.glove)))
            return self
        earlier = read_metadata(folder)
        takes_any_model = self.lmh.enabled or self.attreg.enabled
        regularises = self.attreg.enabled and "answers" in earlier.head
        if not (regularises or (takes_any_model and earlier.architecture != self.architecture)):
            return replace(self, model=inherited_config(self.model, folder, self.architecture))

        # Such a recipe is about its loss. Its dropout and length limit are for a model made from scratch.
        log.info("keeping the %s model of --init, with its dropout", earlier.architecture)
        config_type = _config_type(earlier.architecture, folder)
        model: Any = earlier.config(folder, config_type)
        free = {key: getattr(self.model, key) for key in FREE_KEYS if f"model.{key}" in flags}
        settings = vars(self) | {"architecture": earlier.architecture, "model": replace(model, **free)}
        if "head_dropout" not in flags:
            settings["head_dropout"] = earlier.head.get("head_dropout", self.head_dropout)
        return _schema_of(config_type)(**settings)


def _config_type(architecture: str, source: Path | None = None) -> type:
    """The dataclass of an architecture's `model` keys. ERNIE-ViL's is known without importing torch."""
    return ModelConfig if architecture == ERNIE_VIL else model_class(architecture, source).config_type


@cache
def _schema_of(config_type: type) -> Any:
    model = ("model", config_type, field(default_factory=config_type))
    return make_dataclass("VqaRecipe", [model], bases=(VqaRecipe,), kw_only=True)


def add_annotated_questions(parser: Parser) -> None:
    """The official VQA accuracy on annotated questions, in percent: `predict` and `score` at once."""
    add_examples_flags(
        parser, "--questions", "JSON, or a table", "image", "question", "answer", "question_id"
    )
    parser.add_argument("--annotations", type=Path, metavar="FILE", help="unless the questions have answers")


def _predict_flags(parser: Parser) -> None:
    """Answer each question: as EvalAI's JSON, or with a .csv or .tsv as rows with answer and confidence."""
    add_examples_flags(parser, "--questions", "JSON, or a table", "image", "question", "question_id")
    parser.add_argument("--images", type=Path, metavar="DIR", help="to extract on the way, without --shards")
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    add_shuffle_flag(parser)


def _ask_flags(parser: Parser) -> None:
    """Answer a question about an image, and show the likeliest answers."""
    parser.add_argument("question")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the attended boxes into this file")
    parser.add_argument("--top", type=positive_int, default=5, metavar="N", help="answers to show")


VQA = TaskSpec(
    name="vqa",
    recipes="finetune.vqa.recipes",
    schema=VqaRecipe,
    build="finetune.vqa.task:vqa_task",
    predictor="finetune.vqa.inference:VqaPredictor",
    flags={"evaluate": add_annotated_questions, "predict": _predict_flags, "ask": _ask_flags},
    commands={"faithfulness": "finetune.vqa.commands:faithfulness"},
)
