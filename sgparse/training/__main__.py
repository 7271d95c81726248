"""Train the parser's weights on FACTUAL."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from sgparse.training.factual import read_rows
from sgparse.training.train import TrainConfig, train
from sgparse.training.vectors import load_piece_vectors

TRAINING_FILE = "train_with_ids.csv"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sgparse.training", description=__doc__)
    parser.add_argument("--factual", type=Path, required=True, help=f"the folder that holds {TRAINING_FILE}")
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument(
        "--encoder",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="the model whose WordPiece embeddings become the frozen vectors (default: %(default)s)",
    )
    parser.add_argument("--epochs", type=int, default=TrainConfig.epochs, help="default: %(default)s")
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
        weights = train(rows, load_piece_vectors(args.encoder, config.model.vector_width), config)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    weights.save(args.out)


if __name__ == "__main__":
    main()
