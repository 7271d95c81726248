"""Train the parser's weights on FACTUAL, labelled captions and generated sentences."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sgparse import PARSER_VERSION
from sgparse.model.weights import Weights
from sgparse.score import read_rows
from sgparse.training.examples import read_labels, read_sentences
from sgparse.training.train import TrainConfig, Trainer, teach

TRAINING_FILE = "train_with_ids.csv"
LABELS = Path(__file__).with_name("labels.jsonl")

_SETTINGS = {
    "encoder": "the BERT-style model behind the encoder and the frozen vectors",
    "encoder_layers": "how many of its layers to fine-tune; 0 for the fast parser",
    "epochs": "--out is written after each",
    "epochs_done": "to resume a run, with its --out as --init",
    "taught": "of the teacher's graphs in an epoch",
    "phrases": "FACTUAL's captions in an epoch",
    "generated": "generated sentences in an epoch",
    "learning_rate": "at its peak",
    "seed": "of the start, the mixture and dropout",
}


def _parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m sgparse.training", description=__doc__)
    parser.add_argument("--factual", type=Path, required=True, help=f"the folder that holds {TRAINING_FILE}")
    files: dict[str, Any] = {"type": Path, "nargs": "+", "metavar": "FILE"}
    parser.add_argument(
        "--captions", **files, required=True, help="COCO's JSON, or text with a caption a line"
    )
    parser.add_argument(
        "--exclude", **files, default=[], help="captions never to train on, such as test sets (default: none)"
    )
    parser.add_argument(
        "--labels", type=Path, default=LABELS, help="graphs for some captions (default: ours)"
    )
    parser.add_argument("--init", type=Path, help="weights to start from (default: none)")
    parser.add_argument("--teacher", type=Path, help="weights that label the other captions (default: none)")
    parser.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    parser.add_argument("--bfloat16", action="store_true", help="faster on recent CPUs (default: off)")
    parser.add_argument("--version", action="version", version=PARSER_VERSION)
    for name, about in _SETTINGS.items():
        default = getattr(TrainConfig, name)
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help=f"{about} (default: {default})"
        )
    args = parser.parse_args(argv)
    if not 0 <= args.epochs_done < args.epochs:
        parser.error(f"--epochs must be more than --epochs_done, which is {args.epochs_done}")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out must name a file in an existing folder, not {args.out}")
    return parser, args


def main(argv: Sequence[str] | None = None) -> None:
    parser, args = _parse_arguments(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sgparse").setLevel(logging.INFO)
    torch.set_num_threads(1)  # the weights then do not depend on the number of cores
    config = TrainConfig(bfloat16=args.bfloat16, **{name: getattr(args, name) for name in _SETTINGS})
    try:
        rows = read_rows(args.factual / TRAINING_FILE)
        excluded = {tuple(words) for path in args.exclude for words in read_sentences(path)}
        sentences = [s for path in args.captions for s in read_sentences(path) if tuple(s) not in excluded]
        labelled = read_labels(args.labels, sentences)
        done = {tuple(example.words) for example in labelled}
        plain = [list(words) for words in dict.fromkeys(map(tuple, sentences)) if words not in done]
        taught = list(teach(Weights.load(args.teacher), plain)) if args.teacher else []
        trainer = Trainer(rows, labelled, taught, config, Weights.load(args.init) if args.init else None)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    draft = args.out.with_name(f"{args.out.name}.tmp")
    for weights in trainer.train():
        weights.save(draft)
        draft.replace(args.out)


if __name__ == "__main__":
    main()
