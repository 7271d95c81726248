"""Shards of random content in the shape of real ones, so that a benchmark needs no data and no network."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from tokenizers.implementations import BertWordPieceTokenizer

import sgparse
from benchmarks.support.shard_sets import Sample, write_shards
from pretrain.common.hub import quiet_transformers
from pretrain.corpora.records import Record
from pretrain.engine.optimizer import Schedule, build_optimizer
from pretrain.engine.task import Task
from pretrain.model.pretraining import PretrainingModel
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.losses import pretraining_losses
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING, PretrainingRecipe
from pretrain.regions.types import ExtractorInfo, Regions, top_classes
from pretrain.shards.reader import Shards
from pretrain.shards.writer import IMAGES_PER_SHARD

VOCABULARY_SIZE = 30_522
EXTRACTOR = ExtractorInfo("imported", "random", 2048, class_count=1601, class_scores="distribution")

# How many of 23,602 COCO captions have 9, 10, ... 36 BERT tokens, [CLS] and [SEP] included. The mean is 13.9.
COCO_LENGTH_COUNTS = np.array([
    74, 728, 2842, 4033, 4482, 3756, 2767, 1794, 1081, 702, 445, 259, 185, 105,
    85, 64, 45, 31, 31, 15, 16, 5, 14, 8, 3, 4, 2, 26,
])  # fmt: skip
COCO_LENGTHS = 9 + np.arange(len(COCO_LENGTH_COUNTS))

PLAIN = dict.fromkeys(["compile", "flat_parameters", "attention_kernel", "padded_heads"], "never")
"""The settings of `train` that turn off every fast path."""
PLAIN_FLAGS = [f"--train.{key}={value}" for key, value in PLAIN.items()]

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = [f"w{number:05d}" for number in range(VOCABULARY_SIZE - len(_SPECIAL_TOKENS))]
# Twelve words with COCO's mean of three objects, one attribute and two relationships.
_ROLES = ("", "attribute", "object", "", "relationship", "", "object", "relationship", "", "", "object", "")


def tokenizer() -> Tokenizer:
    vocabulary = {token: number for number, token in enumerate(_SPECIAL_TOKENS + _WORDS)}
    return Tokenizer(BertWordPieceTokenizer(vocabulary)._tokenizer, "[MASK]")


def text_checkpoint(folder: Path) -> Path:
    """That tokenizer, as a folder for `model.text_checkpoint`. It has no weights."""
    quiet_transformers().BertTokenizer(vocab=tokenizer().vocabulary).save_pretrained(folder)
    return folder


def _graph(word_count: int, rng: np.random.Generator) -> sgparse.Graph:
    words = [_WORDS[number] for number in rng.integers(len(_WORDS), size=word_count)]
    objects: list[sgparse.Object] = []
    attributes, relationships = [], []
    for place, (word, role) in enumerate(zip(words, cycle(_ROLES))):
        start = place * (len(word) + 1)
        spans = ((start, start + len(word)),)
        if role == "object":
            objects.append(sgparse.Object(word, spans))
        elif role == "attribute":
            attributes.append(sgparse.Attribute(len(objects), word, spans))
        elif role == "relationship":
            relationships.append(sgparse.Relationship(len(objects) - 1, word, len(objects), spans))
    return sgparse.Graph(
        " ".join(words),
        tuple(objects),
        tuple(node for node in attributes if node.object < len(objects)),
        tuple(node for node in relationships if node.object < len(objects)),
    )


def _samples(count: int, min_regions: int, max_regions: int) -> Iterator[Sample]:
    rng = np.random.default_rng(0)
    for number in range(count):
        regions = int(rng.integers(min_regions, max_regions + 1))
        corners = np.sort(rng.uniform(0, 480, (regions, 2, 2)), axis=1).reshape(regions, 4)
        scores = rng.dirichlet(np.full(EXTRACTOR.class_count, 0.01), regions).astype(np.float32)
        features = rng.exponential(size=(regions, EXTRACTOR.feature_width)).astype(np.float16)
        length = rng.choice(COCO_LENGTHS, p=COCO_LENGTH_COUNTS / COCO_LENGTH_COUNTS.sum())
        yield Sample(
            Record(str(number)),
            Regions(
                np.array([640, 480], np.int32), corners.astype(np.float32), features, *top_classes(scores)
            ),
            [_graph(length - 2, rng)],
        )


def random_shards(
    folder: Path, images: int, min_regions: int, max_regions: int, images_per_shard: int = IMAGES_PER_SHARD
) -> Shards:
    samples = _samples(images, min_regions, max_regions)
    write_shards(
        folder, samples, corpus="random", extractor=EXTRACTOR, skipped={}, images_per_shard=images_per_shard
    )
    return Shards([folder])


def training_flags(recipe: str, shards: Shards, text_folder: Path) -> list[str]:
    """The flags of `vil-pretrain train` for random shards and random weights, which need no download."""
    model = [f"--model.text_checkpoint={text_checkpoint(text_folder)}", "--model.text_init=none"]
    return [f"--recipe={recipe}", f"--data.shards={shards.folders[0]}", *model]


def recipe_with(name: str, out: Path, settings: dict[str, object]) -> PretrainingRecipe:
    flags = {"recipe": name, "out": out, "data.shards": out, **settings}
    arguments = [f"--{key}={value}" for key, value in flags.items()]
    return read_recipe(PRETRAINING, arguments)


def random_task(recipe: PretrainingRecipe, shards: Shards) -> Task:
    """With random weights, the same every time, so that nothing is downloaded."""
    torch.manual_seed(0)
    model = PretrainingModel(recipe.model, tokenizer(), shards.extractor)
    return Task(
        module=model,
        batches=PretrainingBatches(shards, model.tokenizer, model.config, recipe.objectives, seed=0),
        losses=pretraining_losses,
        weights=asdict(recipe.objectives.weights),
        optimizer=build_optimizer(model, recipe.optimizer),
        schedule=Schedule(recipe.optimizer, shards.caption_count / recipe.train.batch_size),
        fingerprints={},
        save_config=model.save_config,
        fixed_shapes=True,
    )
