"""Every key of a fine-tuning recipe. Those under `model` depend on its `architecture`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from pretrain.model.config import Dropout
from pretrain.recipes.schema import ModelRecipe, ShardsConfig

DEFAULT_MIN_ANSWER_COUNT = 9


@dataclass(kw_only=True)
class VqaData(ShardsConfig):
    questions: list[Path]
    """VQA's or VQA-CP's JSON, or tables with the columns image, question and answer."""
    annotations: list[Path] = field(default_factory=list)
    """One for each JSON question file, in the same order."""
    validation_questions: list[Path] = field(default_factory=list)
    """Scored after each epoch, and the best model is kept. Their images must be among the shards too."""
    validation_annotations: list[Path] = field(default_factory=list)
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Without validation questions: the share of the training images, such as 0.05, to validate on."""
    visual_genome: Path | None = None
    """Visual Genome's question_answers.json, with image_data.json beside it, as further training data."""
    answers: Path | None = None
    """The answer list, one a line or as a JSON list. By default it is built from the annotations."""
    min_answer_count: PositiveInt | None = None
    """A built list takes what is the commonest answer to at least this many questions. Unset, a VQA model
    given as `init` keeps its list, and otherwise it is 9."""
    glove: Path | None = None
    """GloVe's text file: the start of the baselines' word embeddings, and AttReg's measure of nearness."""
    encoding: str = "utf-8"
    """That of the tables."""

    def __post_init__(self) -> None:
        if self.validation_annotations and not self.validation_questions:
            raise ValueError("validation_annotations need validation_questions")
        if self.validation_questions and self.hold_out:
            raise ValueError("give validation_questions or hold_out, not both")


@dataclass
class LmhConfig:
    enabled: bool = False
    """Train in an ensemble with each question type's answer prior, so that the model need not learn it."""
    entropy_weight: NonNegativeFloat = 0.36


@dataclass
class AttRegConfig:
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
    architecture: str = "ernie-vil"
    """Decides the keys under `model`; give --recipe with --help to see them."""
    model: Any = None
    data: VqaData
    head_dropout: Dropout = 0.5
    """Before the last layer of the answer head."""
    lmh: LmhConfig = field(default_factory=LmhConfig)
    attreg: AttRegConfig = field(default_factory=AttRegConfig)

    free_keys = (
        ModelRecipe.free_keys
        | ShardsConfig.free_keys
        | {
            *("data.questions", "data.annotations", "data.answers", "data.visual_genome"),
            *("data.validation_questions", "data.validation_annotations", "data.glove", "data.encoding"),
        }
    )

    def __post_init__(self) -> None:
        if self.attreg.enabled and not self.data.glove:
            raise ValueError("AttReg finds key objects by word vectors; give --data.glove FILE")
