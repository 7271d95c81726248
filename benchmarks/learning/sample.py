"""From the sample's files to what the runs read: shards, shards without images, and a small vocabulary."""

import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.support.shard_sets import Sample, write_shards
from finetune.vqa.joining import read_questions
from pretrain.cli import main as vil_pretrain
from pretrain.common.errors import InputError
from pretrain.common.hub import loading, quiet_transformers
from pretrain.regions.types import ExtractorInfo, Regions
from pretrain.shards.format import MANIFEST_FILE
from pretrain.shards.reader import Shards
from sgparse import Graph

SPLITS = ("train", "val", "test")
EXTRACTORS = ("dino", "siglip")
QUESTION_SETS = ("cocoqa", "vqa")

TEXT_CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
_BLANK = ExtractorInfo("imported", "blank", feature_width=1, has_pooled=True)


@dataclass(frozen=True)
class Folders:
    """Where the benchmark's inputs lie, and where it puts its shards and runs."""

    sample: Path
    root: Path
    tasks: Path = Path()
    """The data of grounding, retrieval, VCR and the foils."""
    extractor: str = "dino"
    paper: bool = False
    """Whether pretraining has the paper's six objectives alone."""

    @property
    def out(self) -> Path:
        return self.root if self.extractor == "dino" else self.root / self.extractor

    def run(self, part: str, model: str, seed: int) -> Path:
        return self.out / ("paper" if self.paper else "") / part / f"{model}-{seed}"

    def captions(self, split: str) -> Path:
        return self.sample / f"captions_{split}.json"

    def questions(self, name: str, split: str) -> Path:
        return self.sample / f"{name}_{split}_questions.json"

    def annotations(self, name: str, split: str) -> Path:
        return self.sample / f"{name}_{split}_annotations.json"

    def shards(self, split: str, *, blind: bool = False) -> Path:
        return self.out / ("blind-shards" if blind else "shards") / split

    def flickr(self, part: str) -> Path:
        """Shards: `boxes` at the annotated boxes, `grid`, or a split of the grid with its captions."""
        return self.out / f"flickr-{part}"

    def choices(self, split: str) -> Path:
        return self.tasks / "choices" / f"{split}.jsonl.gz"

    @property
    def refs(self) -> Path:
        return self.tasks / "flickr" / "refs.json.gz"

    @property
    def foils(self) -> Path:
        return self.tasks / "compositional" / "sugarcrepe"

    def pretraining(self, variant: str, seed: int) -> Path:
        return self.run("pretraining", variant, seed)

    @property
    def regions(self) -> Path:
        return self.out / "regions"

    @property
    def words(self) -> Path:
        return self.root / "words"


def prepare(folders: Folders, *, blind: bool) -> None:
    extraction = [
        f"--images={folders.sample / 'images'}",
        f"--extractor={folders.extractor}",
        "--corpus=coco",
    ]
    for split in SPLITS:
        if not (folders.shards(split) / MANIFEST_FILE).exists():
            _shard(folders.regions, *extraction, "--images_per_shard=1000")
            _shard(
                folders.shards(split), f"--shards={folders.regions}", f"--captions={folders.captions(split)}"
            )
        if blind:
            _make(folders.shards(split, blind=True), write_blind_shards, folders.shards(split))
    _make(folders.words, _write_words, folders)


def prepare_flickr(folders: Folders, *, boxes: bool, captions: bool) -> None:
    source = folders.refs.parent
    extraction = [f"--images={source / 'images'}", f"--extractor={folders.extractor}", "--corpus=flickr"]
    if boxes:
        _shard(folders.flickr("boxes"), *extraction, f"--boxes={source / 'instances.json'}")
    if captions:
        _shard(folders.flickr("grid"), *extraction)
        flags = [f"--shards={folders.flickr('grid')}", f"--captions={source / 'dataset_flickr30k.json.gz'}"]
        for split in SPLITS:
            _shard(folders.flickr(split), *flags, f"--split={split}")


def check_present(paths: Iterable[Path], flag: str) -> None:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: not found; docs/results.md says what {flag} holds")


def check_sample(folders: Folders) -> None:
    paths = [folders.sample / "images", *map(folders.captions, SPLITS)]
    for file_of in (folders.questions, folders.annotations):
        paths += [file_of(name, split) for name in QUESTION_SETS for split in SPLITS]
    check_present(paths, "--sample")


def _shard(out: Path, *flags: str) -> None:
    if not (out / MANIFEST_FILE).exists():
        with redirect_stdout(sys.stderr):
            if status := vil_pretrain(["shard", *flags, f"--out={out}"]):
                raise SystemExit(status)


def _make(folder: Path, write: Callable[..., None], source: object) -> None:
    """Write a folder once, and whole or not at all."""
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        write(unfinished, source)
        unfinished.rename(folder)


def write_blind_shards(folder: Path, seeing: Path) -> None:
    """The same captions in the same order, so also with the same masks, beside one region that is zero."""
    shards, zero = Shards([seeing]), np.zeros((1, 1), np.float16)
    blank = Regions(np.ones(2, np.int32), np.array([[0, 0, 1, 1]], np.float32), zero, pooled=zero[0])
    samples = (
        Sample(record, blank, list(map(Graph.from_dict, shards.graphs_of(captions))))
        for record, captions in zip(
            shards.records(), shards.captions_of(range(shards.image_count)), strict=True
        )
    )
    write_shards(folder, samples, corpus="coco", extractor=_BLANK, skipped={})


def _training_texts(folders: Folders) -> Iterator[str]:
    shards = Shards([folders.shards("train")])
    yield from (graph["text"] for graph in shards.graphs_of(range(shards.caption_count)))
    for name in QUESTION_SETS:
        yield from (question.text for question in read_questions(folders.questions(name, "train")))


def _write_words(folder: Path, folders: Folders) -> None:
    """MiniLM with only the word pieces of the training text: all 30,522 would make a step a third longer."""
    transformers = quiet_transformers()
    with loading(TEXT_CHECKPOINT):
        tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_CHECKPOINT)
        model = transformers.AutoModel.from_pretrained(TEXT_CHECKPOINT)
    used = {number for ids in tokenizer(list(_training_texts(folders))).input_ids for number in ids}
    used.update(tokenizer.all_special_ids)
    # With every letter, any other word can still be spelt.
    kept = sorted(
        (number, piece)
        for piece, number in tokenizer.get_vocab().items()
        if number in used or (piece.isascii() and len(piece.removeprefix("##")) == 1)
    )
    rows = model.get_input_embeddings().weight[[number for number, _ in kept]]
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows))
    model.config.vocab_size = len(kept)
    model.save_pretrained(folder)
    transformers.BertTokenizer({piece: row for row, (_, piece) in enumerate(kept)}).save_pretrained(folder)
