"""Pretraining three ways: with scene graphs, with ordinary masking, and on text alone."""

import json
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.learning.runs import Figures, train_and_measure
from benchmarks.learning.sample import Folders
from benchmarks.support.measuring import run_module
from pretrain.common.files import read_yaml
from pretrain.model.config import ModelConfig
from pretrain.model.tokenizer import Tokenizer
from pretrain.objectives.config import NODE_KINDS, ObjectivesConfig
from pretrain.objectives.masking import NO_TARGET, mask_text
from pretrain.shards.reader import Shards

SCENE_GRAPHS, ORDINARY, TEXT_ONLY = VARIANTS = ("scene-graphs", "ordinary-masking", "text-only")

RECIPE = Path(__file__).with_name("pretraining.yaml")


def pretrain(folders: Folders, variant: str, seed: int, steps: int | None, share: float) -> Figures:
    blind = variant == TEXT_ONLY
    flags = settings(folders, variant, seed, share) + ([f"--train.steps={steps}"] if steps else [])

    def measure(model: Path) -> Figures:
        # The test's pool is evaluate's default. Without pictures, there is nothing to retrieve.
        pools = {"val": 0, "test": 0 if blind else 200}
        return {
            split: _evaluate(model, folders.shards(split, blind=blind), pool) for split, pool in pools.items()
        }

    return train_and_measure("pretrain", flags, folders.pretraining(variant, seed), measure)


def settings(folders: Folders, variant: str, seed: int, share: float = 1) -> list[str]:
    return [
        f"--recipe={RECIPE}",
        f"--model.text_checkpoint={folders.words}",
        f"--data.shards={folders.shards('train', blind=variant == TEXT_ONLY)}",
        f"--train.seed={seed}",
        *_changes(folders, variant),
        *_length(share, batch_share=0.5 if variant == TEXT_ONLY else 1),
    ]


def _changes(folders: Folders, variant: str) -> list[str]:
    if variant == ORDINARY:
        no_nodes = [f"--objectives.weights.{kind}=0" for kind in NODE_KINDS]
        # One mean then stands for four, so the text keeps its share of the gradient.
        token = ["--objectives.weights.token=4", f"--objectives.token_rate={_masked_share(folders):.4f}"]
        return no_nodes + token
    if variant == TEXT_ONLY:
        return ["--objectives.weights.matching=0", "--objectives.weights.region=0"]
    return []


def _length(share: float, batch_share: float) -> list[str]:
    """Half of the pairs are false and have no targets. Without them, half the batch has as many targets."""
    recipe, scale = read_yaml(RECIPE), share * batch_share
    decays = (str(epoch * scale) for epoch in recipe["optimizer"]["decay_epochs"])
    flags = [
        f"--train.batch_size={round(recipe['train']['batch_size'] * batch_share)}",
        f"--train.epochs={recipe['train']['epochs'] * scale}",
        *("--optimizer.decay_epochs", *decays),
    ]
    return flags if scale != 1 else []


@cache
def _masked_share(folders: Folders) -> float:
    """Of the training captions' tokens, by scene graphs and ordinary masking together."""
    shards, tokenizer = Shards([folders.shards("train")]), Tokenizer.of_checkpoint(str(folders.words))
    graphs = shards.graphs_of(range(shards.caption_count))
    tokens = tokenizer.encode([graph["text"] for graph in graphs], ModelConfig.max_tokens)
    masked = mask_text(graphs, tokens, np.arange(len(graphs)), 0, ObjectivesConfig(), tokenizer)
    return float((masked.objectives != NO_TARGET).sum() / (tokens.lengths - 2).sum())


def _evaluate(model: Path, shards: Path, pool: int) -> Figures:
    flags = [f"--shards={shards}", f"--retrieval_images={pool}", "--json"]
    output, _ = run_module("pretrain", "evaluate", model, *flags, stderr=subprocess.DEVNULL)
    return json.loads(output)
