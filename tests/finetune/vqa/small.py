"""Minute forms of every VQA model, and data with class names and word vectors."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch

from benchmarks.support.shard_sets import Sample, write_shards
from finetune.vqa.models import model_class
from finetune.vqa.spec import VQA
from finetune.vqa.task import vqa_task
from pretrain.corpora.records import Record
from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from tests.support import CLASS_COUNT, MICRO_MODEL, extractor_info, random_regions, run_on_ranks, write_json

SHAPES = ["circle", "square", "triangle", "star"]
ANSWERS = ["red", "green", "2", "yes", "no", "star"]
QUESTIONS = ["What colour is the circle?", "How many shapes are there, in all?", "What's left of the star?"]

MCAN = {"layers": 2, "width": 12, "heads": 3, "ffn": 10, "reduction_width": 7, "fused_width": 9}
MCAN_FORMS = [
    {"layer": layer, "arrangement": arrangement}
    for layer, arrangement in product(["id-ga", "sa-ga", "sa-sga"], ["stacking", "encoder-decoder"])
]
SIZES = {
    "ernie-vil": MICRO_MODEL,
    "butd": {"width": 11, "word_width": 5},
    "updn": {"width": 11, "word_width": 5},
    "mcan": {**MCAN, "word_width": 5},
    "question-only": {"width": 11, "word_width": 5},
}


def small_model(architecture, bert_tokenizer=None, mixin=False, extractor=None, **settings):
    torch.manual_seed(0)
    model_type = model_class(architecture)
    config = model_type.config_type(**SIZES[architecture] | settings)
    tokenizer = bert_tokenizer if architecture == "ernie-vil" else model_type.new_tokenizer(config, QUESTIONS)
    model = model_type(config, tokenizer, extractor or extractor_info(), ANSWERS, mixin=mixin).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def named_shards(folder, records=None):
    """Random regions, whose classes are named like the things that the scene questions ask about."""
    rng = np.random.default_rng(0)
    records = records or [Record(str(number)) for number in range(20)]
    info = replace(extractor_info(), class_names=[*SHAPES * 4, *["wall"] * (CLASS_COUNT - 16)])
    samples = (Sample(record, random_regions(rng), []) for record in records)
    write_shards(folder, samples, corpus="test", extractor=info, skipped={}, images_per_shard=7)
    return folder


def write_glove(path, vectors):
    path.write_text("".join(f"{word} {' '.join(map(str, vector))}\n" for word, vector in vectors.items()))
    return path


def model_flags(settings):
    return [part for key, value in settings.items() for part in (f"--model.{key}", value)]


def task_of(*flags):
    recipe = read_recipe(VQA, flags)
    return vqa_task(recipe, Run(recipe))


def train_all(rank_count, cases, folder):
    listed = write_json(folder / "cases.json", [[str(flag) for flag in flags] for flags in cases])
    return run_on_ranks(rank_count, "tests/finetune/vqa/cases.py", listed)
