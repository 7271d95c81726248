"""Minute data and models for grounding, retrieval and VCR, on the 20 images of the `shards` fixture."""

import csv
import json

import torch

from finetune.tasks import installed_tasks
from pretrain.common import plugins
from pretrain.engine.run.folder import Run
from pretrain.model.config import ModelConfig
from pretrain.recipes.reader import read_recipe
from tests.finetune.vqa.small import model_flags
from tests.support import MICRO_MODEL, extractor_info

COLOURS = ["red", "green", "blue", "yellow"]
SHAPES = ["circle", "square", "triangle", "star"]


def small_model(model_class, tokenizer, extractor=None, **settings):
    torch.manual_seed(0)
    model = model_class(
        ModelConfig(**MICRO_MODEL | settings), tokenizer, extractor or extractor_info()
    ).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def write_csv(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def phrase_rows(shards):
    """Two phrases for each image, about its first and its last region. The last five images are `val`."""
    yield ["image", "phrase", "x1", "y1", "x2", "y2", "split"]
    for image in range(shards.image_count):
        for turn, box in enumerate(shards.regions(image).boxes[[0, -1]].tolist()):
            phrase = f"the {'small ' * (image % 3)}{COLOURS[image % 4]} {SHAPES[turn]}"
            yield [image, phrase, *box, "val" if image >= 15 else "train"]


def vcr_record(number, **changes):
    return {
        "annot_id": f"val-{number}",
        "img_fn": str(number % 20),
        "objects": ["person", "star", "person"],
        "question": ["what", "colour", "is", [number % 3], "?"],
        "answer_choices": [[colour, *["star"] * (number % 2)] for colour in COLOURS],
        "answer_label": number % 4,
        "rationale_choices": [[[0, 2], "are", "left", "of", shape] for shape in SHAPES],
        "rationale_label": number // 2 % 4,
    } | changes


def training_flags(task, shards, text_checkpoint, *further):
    model = model_flags({**MICRO_MODEL, "text_checkpoint": text_checkpoint, "feature_dropout": 0})
    flags = [
        "--recipe",
        f"{task}-tiny",
        *model,
        "--model.max_tokens",
        36,
        "--head_dropout",
        0,
        "--data.shards",
        shards,
    ]
    flags += ["--train.batch_size", 7, "--optimizer.learning_rate", 0.01, "--optimizer.warmup_steps", 0]
    return [str(flag) for flag in (*flags, *further)]


def task_of(task, *arguments):
    spec = plugins.load("task", task, installed_tasks(), None)
    recipe = read_recipe(spec, training_flags(task, *arguments))
    return spec.build_task(recipe, Run(recipe))
