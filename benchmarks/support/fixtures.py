"""Small real things for benchmarks and tests to run on: a text checkpoint, shards and a recipe."""

import json
import random
from dataclasses import replace
from itertools import starmap

import numpy as np
import torch
import yaml

import sgparse
from benchmarks.support.shard_sets import Sample, write_shards
from pretrain.corpora.records import Record
from pretrain.corpora.scenes import captions_of, random_scene
from pretrain.regions.types import ExtractorInfo, Regions, top_classes
from pretrain.shards.reader import Shards

WORDS = """
    a the is to of left right above below small large red green blue yellow purple circle square triangle star
    what how many colour shape shapes size object are there ? .
"""
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *dict.fromkeys([*WORDS.split(), *"abcdefghijklmnopqrstuvwxyz"]),
    *(f"##{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"),
]

# Every size differs from the others, so that a mix-up of two cannot pass.
MICRO_MODEL = {
    "text_layers": 3,
    "text_width": 16,
    "text_heads": 2,
    "text_ffn": 28,
    "visual_layers": 2,
    "visual_width": 24,
    "visual_heads": 3,
    "visual_ffn": 18,
    "co_width": 20,
    "co_heads": 5,
    "positions": 40,
    "dropout": 0.0,
}
FEATURE_WIDTH, CLASS_COUNT = 13, 21


def write_text_checkpoint(folder, family="Bert", **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 28}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(VOCABULARY), **(sizes | settings))
    model = getattr(transformers, f"{family}Model")(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def random_regions(rng, class_scores="distribution", count=None):
    count = count or int(rng.integers(1, 9))
    corners = np.sort(rng.uniform(0, 1, (count, 2, 2)), axis=1).reshape(count, 4) * (640, 480, 640, 480)
    regions = Regions(
        np.array([640, 480], np.int32),
        corners.astype(np.float32),
        rng.normal(size=(count, FEATURE_WIDTH)).astype(np.float16),
        pooled=rng.normal(size=FEATURE_WIDTH).astype(np.float16),
    )
    if class_scores != "none":
        kept = 1 if class_scores == "label" else None
        ids, probabilities = top_classes(rng.dirichlet(np.ones(CLASS_COUNT), count).astype(np.float32))
        regions.class_ids, regions.class_probabilities = ids[:, :kept], probabilities[:, :kept]
    return regions


def extractor_info(class_scores="distribution", identity="random"):
    class_count = 0 if class_scores == "none" else CLASS_COUNT
    return ExtractorInfo("imported", identity, FEATURE_WIDTH, class_count, class_scores, has_pooled=True)


def scene_captions(images):
    rng = random.Random(0)
    return [captions_of(random_scene(rng), rng) for _ in range(images)]


def make_shards(
    folder,
    captions,
    class_scores="distribution",
    identity="random",
    records=None,
    seed=0,
    corpus="test",
    images_per_shard=7,
    vector_width=0,
):
    """An image of random regions for each list of captions, in several tars."""
    rng = np.random.default_rng(seed)
    records = records or [Record(str(number)) for number in range(len(captions))]

    def sample(record, texts):
        regions, graphs = random_regions(rng, class_scores), list(sgparse.parse_many(texts))
        if not vector_width:
            return Sample(record, regions, graphs)
        # As from a mediocre dual encoder: a caption's vector is its image's, with noise.
        image = rng.normal(size=vector_width)
        vectors = np.vstack([image, image + rng.normal(size=(len(texts), vector_width))])
        vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float16)
        return Sample(record, replace(regions, vector=vectors[0]), graphs, vectors[1:])

    samples = starmap(sample, zip(records, captions, strict=True))
    info = replace(extractor_info(class_scores, identity), vector_width=vector_width)
    write_shards(
        folder, samples, corpus=corpus, extractor=info, skipped={}, images_per_shard=images_per_shard
    )
    return Shards([folder])


def write_recipe(path, text_checkpoint):
    recipe = {
        "model": {**MICRO_MODEL, "text_checkpoint": str(text_checkpoint)},
        "train": {"steps": 6, "batch_size": 7, "precision": "fp32", "log_every": 2},
        "optimizer": {"learning_rate": 0.01, "warmup_steps": 2},
    }
    path.write_text(yaml.safe_dump(recipe))
    return path


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses_of(run):
    return [record["loss"] for record in metrics_of(run)]
