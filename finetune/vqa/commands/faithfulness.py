"""The accuracy that is left when only the top or bottom regions of a ranking are kept, in percent."""

import argparse
import json
from pathlib import Path

from finetune.examples import ImageFinder
from finetune.running import model_and_shards
from finetune.vqa.batches import VqaBatches
from finetune.vqa.examples import read_examples
from finetune.vqa.faithfulness import faithfulness
from finetune.vqa.models.base import VqaModel
from pretrain.commandline import Parser
from pretrain.commands.shared import add_model_and_shards, ranks_if_launched
from pretrain.corpora.columns import TableOptions, add_table_flags
from pretrain.errors import InputError

RANKINGS = ["attention", "gradcam"]


def percent(text: str | float) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 100")
    return float(text)


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE")
    parser.add_argument("--annotations", type=Path, metavar="FILE", help="unless the questions have answers")
    parser.add_argument("--ranking", nargs="+", choices=RANKINGS, default=RANKINGS, help="both by default")
    parser.add_argument(
        "--keep", nargs="+", type=percent, default=[10, 20], metavar="N", help="percent; 10 and 20 by default"
    )
    add_table_flags(parser, "image", "question", "answer", "question_id")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)

    model, shards = model_and_shards(VqaModel, options)
    if not model.exposes_attention:
        raise InputError(f"{options.model}: a {model.architecture} model does not attend to regions")
    annotations = [options.annotations] if options.annotations else []
    examples = read_examples([options.questions], annotations, ImageFinder(shards), TableOptions.of(options))
    with ranks_if_launched() as ranks:
        table = faithfulness(
            model,
            VqaBatches(shards, model.packer, examples.texts, examples.images),
            examples.annotations,
            rankings=options.ranking,
            percents=options.keep,
            ranks=ranks,
            batch_size=options.batch_size,
        )
        if ranks.is_main:
            print(
                json.dumps(table)
                if options.json
                else _as_text(table["all"], {r: table[r] for r in options.ranking})
            )


def _as_text(whole: float, rows: dict[str, dict[str, float]]) -> str:
    columns = ["all", *(f"{part.replace('_', ' ')}%" for part in next(iter(rows.values())))]
    lines = ["regions kept" + "".join(f"{column:>12}" for column in columns)]
    for ranking, parts in rows.items():
        lines.append(f"{ranking:<12}" + "".join(f"{value:12.2f}" for value in (whole, *parts.values())))
    return "\n".join(lines)
