"""Retrieval by vectors: a linear map as the baseline, shorter runs, and the runs of the guide."""

import json
import tempfile
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import sgparse
from benchmarks.learning import pretraining
from benchmarks.learning.pretraining import POOL, POOLS, SCENE_GRAPHS
from benchmarks.learning.runs import Figures, train_and_measure
from benchmarks.learning.sample import TEXT_CHECKPOINT, Folders
from benchmarks.support.shard_sets import Sample, write_shards
from pretrain.common.files import write_json
from pretrain.common.hub import loading, quiet_transformers
from pretrain.engine.ranks import Ranks
from pretrain.evaluation.retrieval import choose_pools, recalls, retrieve
from pretrain.model.pretraining import PretrainingModel
from pretrain.shards.format import caption_vectors
from pretrain.shards.reader import Shards

LINEAR_MAP, QUARTER = "linear-map", "quarter-schedule"

# The guide's command, with the images that it is given. `small` is cut to the CPU time of `tiny`.
GUIDE = {
    "tiny-600": (600, "--recipe=tiny --train.epochs=8"),
    "tiny-6000": (6000, "--recipe=tiny --train.epochs=8"),
    "small-6000": (6000, "--recipe=small --train.steps=700 --optimizer.warmup_steps=100"),
}
# A quarter of the schedule, in the order of a large corpus scaled down: as with CC and SBU, an epoch has four
# windows, with 64 blocks of each lane in each.
LANES, SORTED = "quarter-in-lanes", "quarter-in-lanes-sorted"
_LANES = ["--data.lanes=4", "--data.block_pairs=24", "--data.window_pairs=6144"]
RUNS = (QUARTER, LANES, SORTED, *GUIDE)

_RIDGES, _POWERS = (0.01, 0.03, 0.1, 0.3), (1, 2, 3)


def pretrain(folders: Folders, name: str, seed: int, steps: int | None) -> Figures:
    flags = settings(folders, name, seed) + ([f"--train.steps={steps}"] if steps else [])

    def measure(folder: Path) -> Figures:
        model, alone = PretrainingModel.from_pretrained(folder), Ranks(0, 1, torch.device("cpu"))
        return {
            split: retrieve(
                model, Shards([folders.shards(split)]), alone, pool=POOL, seed=0, batch_size=256, pools=POOLS
            )
            for split in ("val", "test")
        }

    return train_and_measure("pretrain", flags, folders.run("vectors", name, seed), measure)


def settings(folders: Folders, name: str, seed: int) -> list[str]:
    if name == QUARTER:
        return pretraining.settings(folders, SCENE_GRAPHS, seed, share=0.25)
    if name in (LANES, SORTED):
        shards = _sorted_by_caption(folders) if name == SORTED else folders.shards("train")
        others = [flag for flag in settings(folders, QUARTER, seed) if not flag.startswith("--data.shards")]
        return [*others, f"--data.shards={shards}", *_LANES]
    images, flags = GUIDE[name]
    shards, others = folders.shards("train"), folders.out / f"beyond-{images}.json"
    write_json(others, [record.name for record in islice(Shards([shards]).records(), images, None)])
    return [*flags.split(), f"--data.shards={shards}", f"--data.exclude={others}", f"--train.seed={seed}"]


def _sorted_by_caption(folders: Folders) -> Path:
    """The training shards, with their images in the alphabetical order of their first captions."""
    if not (folder := folders.shards("train").with_name("train-sorted")).exists():
        shards = Shards([folders.shards("train")])
        graphs = list(map(shards.graphs_of, shards.captions_of(range(shards.image_count))))
        records, with_vectors = list(shards.records()), bool(shards.extractor.vector_width)
        samples = (
            Sample(
                records[image],
                shards.regions(image),
                list(map(sgparse.Graph.from_dict, graphs[image])),
                caption_vectors(graphs[image]) if with_vectors else None,
            )
            for image in sorted(
                range(len(graphs)), key=lambda image: graphs[image][0]["text"].strip().lower()
            )
        )
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            write_shards(
                Path(temporary, "set"), samples, corpus="sorted", extractor=shards.extractor, skipped={}
            )
            if not folder.exists():  # another seed's thread may have been faster
                Path(temporary, "set").rename(folder)
    return folder


def linear_map(folders: Folders) -> Figures:
    """Canonical correlation between the images' features and frozen MiniLM sentence vectors, tuned on val."""
    if (kept := folders.out / f"{LINEAR_MAP}.json").exists():
        return json.loads(kept.read_text())
    start, train = time.process_time(), Shards([folders.shards("train")])
    captions = range(train.caption_count)
    images = _image_features(train, range(train.image_count))[train.images_of(captions)]
    texts = _sentence_vectors([graph["text"] for graph in train.graphs_of(captions)])
    maps = [each for ridge in _RIDGES for each in canonical_maps(images, texts, ridge, _POWERS)]

    def recalls_of(split: str, candidates: Sequence[tuple[Tensor, Tensor]]) -> list[Figures]:
        shards = Shards([folders.shards(split)])
        pools = choose_pools(shards, POOL, 0, POOLS)
        inputs = [
            (
                _image_features(shards, pool.images) - images.mean(0),
                _sentence_vectors(pool.texts) - texts.mean(0),
            )
            for pool in pools
        ]
        found = []
        for of_images, of_texts in candidates:
            cosines = [
                F.normalize(read @ of_texts) @ F.normalize(seen @ of_images).T for seen, read in inputs
            ]
            found.append(recalls(pools, ((each, each.T) for each in cosines)))
        return found

    on_val = recalls_of("val", maps)
    best = max(range(len(maps)), key=lambda number: sum(side["r1"] for side in on_val[number].values()))
    cost = {"cpu_seconds": time.process_time() - start}
    write_json(
        kept, figures := {"cost": cost, "val": on_val[best], "test": recalls_of("test", [maps[best]])[0]}
    )
    return figures


def canonical_maps(
    images: Tensor, texts: Tensor, ridge: float, powers: Sequence[int]
) -> list[tuple[Tensor, Tensor]]:
    """For each power, both projections, with each direction weighted by its correlation to that power."""
    centred = [side - side.mean(0) for side in (images, texts)]
    whitening = []
    for side in centred:
        variances, axes = torch.linalg.eigh((side.T @ side / len(side)).double())
        whitening.append(axes * (variances + ridge * variances.mean()).rsqrt())
    cross = (centred[0].T @ centred[1] / len(images)).double()
    left, correlations, right = torch.linalg.svd(whitening[0].T @ cross @ whitening[1], full_matrices=False)
    of_images, of_texts = whitening[0] @ left, whitening[1] @ right.T
    return [((of_images * correlations**n).float(), (of_texts * correlations**n).float()) for n in powers]


def _image_features(shards: Shards, images: Sequence[int]) -> Tensor:
    """What the model's own image vector starts from: the whole image's feature, and the regions' mean."""
    rows = [(each.pooled, each.features.mean(0, dtype=np.float32)) for each in map(shards.regions, images)]
    return F.normalize(torch.from_numpy(np.array(rows, np.float32)), dim=2).flatten(1)


@torch.no_grad()
def _sentence_vectors(texts: Sequence[str]) -> Tensor:
    transformers = quiet_transformers()
    with loading(TEXT_CHECKPOINT):
        tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_CHECKPOINT)
        model = transformers.AutoModel.from_pretrained(TEXT_CHECKPOINT)
    ids = tokenizer(list(texts), truncation=True).input_ids
    lengths, vectors = torch.tensor(list(map(len, ids))), torch.empty(len(ids), model.config.hidden_size)
    for length in lengths.unique():  # so that nothing is padded
        for rows in (lengths == length).nonzero()[:, 0].split(128):
            vectors[rows] = model(torch.tensor([ids[row] for row in rows])).last_hidden_state.mean(1)
    return F.normalize(vectors)
