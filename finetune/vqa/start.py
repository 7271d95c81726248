"""Where a run's model comes from: its own checkpoint, an earlier model, or words alone."""

import logging
from collections.abc import Sequence
from pathlib import Path

from finetune.vqa.models import model_class
from finetune.vqa.models.base import VqaModel
from finetune.vqa.models.words import UNKNOWN, WordModel
from finetune.vqa.recipes.schema import VqaRecipe
from pretrain.engine.run.folder import Run
from pretrain.model.start import check_shards_fit
from pretrain.model.stored import read_description
from pretrain.model.tokenizer import Tokenizer
from pretrain.regions.types import ExtractorInfo, check_extractor
from pretrain.tensor_files import WEIGHTS_FILE, load_checked_tensors

log = logging.getLogger(__name__)


def start_model(
    recipe: VqaRecipe,
    run: Run,
    extractor: ExtractorInfo,
    questions: Sequence[str],
    answers: list[str],
) -> VqaModel:
    check_shards_fit(recipe.model, extractor)
    if run.checkpoint:
        return VqaModel.from_pretrained(run.checkpoint)
    model_type, init = model_class(recipe.architecture), run.branch_point or recipe.init
    tokenizer = Tokenizer.load(init) if init else model_type.new_tokenizer(recipe.model, questions)
    model = model_type(recipe.model, tokenizer, extractor, answers, recipe.head_dropout, recipe.lmh.enabled)
    if init:
        _take_weights(model, init, recipe.data.allow_other_extractor)
        _warn_of_unknown_words(model, questions, init)
    else:
        model.start_text(recipe.data.glove)
    return model


def _warn_of_unknown_words(model: VqaModel, questions: Sequence[str], init: Path) -> None:
    if isinstance(model, WordModel):
        sample = questions[:: 1 + len(questions) // 10_000]
        unknown = (
            model.tokenizer.encode(sample, model.config.max_tokens).ids == model.tokenizer.vocabulary[UNKNOWN]
        )
        if unknown.any():
            log.warning(f"{init} keeps its vocabulary, which lacks {unknown.mean():.1%} of the words asked")


def _take_weights(model: VqaModel, init: Path, allow_other_extractor: bool) -> None:
    """Of every part that both models have. The decoder is one only if the answers are the same."""
    earlier, flag = read_description(init), "--data.allow_other_extractor true"
    check_extractor(init, earlier.extractor, model.extractor, allow_other=allow_other_extractor, flag=flag)
    parts = {name.partition(".")[0] for name, _ in model.named_parameters()}
    new = parts - {"backbone"} if earlier.kind != model.kind else set()
    if earlier.head.get("answers") != model.answers:
        new.add("answer_decoder")
    if model.mixin and not earlier.head.get("mixin"):
        new.add("mixin")
    model.load_weights(
        init, load_checked_tensors(init / WEIGHTS_FILE), prefix=tuple(f"{part}." for part in parts - new)
    )
    log.info(
        "starting from %s, %s", init, f"with a new {', '.join(sorted(new))}" if new else "heads included"
    )
