"""Train the parser's weights on FACTUAL and on caption files."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sgparse.training.captions import read_labels, read_sentences
from sgparse.training.context import ContextReader
from sgparse.training.factual import read_rows
from sgparse.training.train import TrainConfig, Trainer
from sgparse.training.vectors import load_piece_vectors

TRAINING_FILE = "train_with_ids.csv"
LABELS = Path(__file__).with_name("labels.jsonl")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sgparse.training", description=__doc__)
    parser.add_argument("--factual", type=Path, required=True, help=f"the folder that holds {TRAINING_FILE}")
    files: dict[str, Any] = {"type": Path, "nargs": "+", "metavar": "FILE"}
    parser.add_argument(
        "--captions", **files, required=True, help="COCO's JSON, or text with a caption a line"
    )
    parser.add_argument(
        "--exclude", **files, default=[], help="captions never to train on, such as test sets"
    )
    parser.add_argument(
        "--labels", type=Path, default=LABELS, help="graphs for some captions (default: ours)"
    )
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument(
        "--encoder",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="the BERT-style model behind the frozen vectors and the teacher (default: %(default)s)",
    )
    parser.add_argument(
        "--epochs", type=int, default=TrainConfig.epochs, help="of the last stage (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=TrainConfig.seed, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out must name a file in an existing folder, not {args.out}")

    logging.basicConfig(format="%(message)s")
    logging.getLogger("sgparse").setLevel(logging.INFO)
    torch.set_num_threads(1)  # the weights then do not depend on the number of cores
    config = TrainConfig(seed=args.seed, epochs=args.epochs)
    try:
        rows = read_rows(args.factual / TRAINING_FILE)
        excluded = {tuple(words) for path in args.exclude for words in read_sentences(path)}
        sentences = [s for path in args.captions for s in read_sentences(path) if tuple(s) not in excluded]
        labelled = read_labels(args.labels, sentences)
        vectors = load_piece_vectors(args.encoder, config.model.vector_width)
        weights = Trainer(rows, labelled, sentences, vectors, config).train(ContextReader(args.encoder))
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    weights.save(args.out)


if __name__ == "__main__":
    main()
