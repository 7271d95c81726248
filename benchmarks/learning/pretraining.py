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

POOL, POOLS = 200, 5

_BATCH_SIZE = 64


def pretrain(folders: Folders, variant: str, seed: int, steps: int | None, share: float) -> Figures:
    blind = variant == TEXT_ONLY
    flags = settings(folders, variant, seed, share) + ([f"--train.steps={steps}"] if steps else [])

    def measure(model: Path) -> Figures:
        # Without vectors each pool costs minutes, and without images there is nothing to retrieve.
        pools = [
            f"--retrieval_images={0 if blind else POOL}",
            f"--retrieval_pools={1 if folders.paper else POOLS}",
        ]
        flags = [f"--shards={folders.shards('test', blind=blind)}", *pools, "--json"]
        output, _ = run_module("pretrain", "evaluate", model, *flags, stderr=subprocess.DEVNULL)
        return {"test": json.loads(output)}

    return train_and_measure("pretrain", flags, folders.pretraining(variant, seed), measure)


def settings(folders: Folders, variant: str, seed: int, share: float = 1) -> list[str]:
    recipe = Path(__file__).with_name("paper.yaml" if folders.paper else "pretraining.yaml")
    return [
        f"--recipe={recipe}",
        f"--model.text_checkpoint={folders.words}",
        f"--data.shards={folders.shards('train', blind=variant == TEXT_ONLY)}",
        f"--train.seed={seed}",
        *_changes(folders, variant),
        *_length(recipe, share, batch_share=0.5 if variant == TEXT_ONLY and folders.paper else 1),
    ]


def _changes(folders: Folders, variant: str) -> list[str]:
    if variant == ORDINARY:
        no_nodes = [f"--objectives.weights.{kind}=0" for kind in NODE_KINDS]
        # One mean then stands for four, so the text keeps its share of the gradient.
        token = ["--objectives.weights.token=4", f"--objectives.token_rate={_masked_share(folders):.4f}"]
        return no_nodes + token
    if variant == TEXT_ONLY:
        return [f"--objectives.weights.{name}=0" for name in ("matching", "region", "contrastive")]
    return []


def _length(path: Path, share: float, batch_share: float) -> list[str]:
    """Scale the schedule. Half of the paper's batch is false pairs, which a text-only model goes without."""
    recipe, scale = read_yaml(path), share * batch_share
    decays = (str(epoch * scale) for epoch in recipe["optimizer"]["decay_epochs"])
    flags = [
        f"--train.batch_size={round(_BATCH_SIZE * batch_share)}",
        f"--train.epochs={recipe['train']['epochs'] * scale}",
        *("--optimizer.decay_epochs", *decays),
    ]
    return flags if scale != 1 else []


@cache
def _masked_share(folders: Folders) -> float:
    """The share of the training captions' tokens that scene graphs and ordinary masking hide together."""
    shards, tokenizer = Shards([folders.shards("train")]), Tokenizer.of_checkpoint(str(folders.words))
    graphs = shards.graphs_of(range(shards.caption_count))
    tokens = tokenizer.encode([graph["text"] for graph in graphs], ModelConfig.max_tokens)
    masked = mask_text(graphs, tokens, np.arange(len(graphs)), 0, ObjectivesConfig(), tokenizer)
    return float((masked.objectives != NO_TARGET).sum() / (tokens.lengths - 2).sum())
