"""`vil-finetune faithfulness`, for a VQA model."""

import json

from jsonargparse import Namespace

from finetune.examples import ImageFinder
from finetune.running import model_and_shards
from finetune.vqa.batches import VqaBatches
from finetune.vqa.examples import read_examples
from finetune.vqa.faithfulness import faithfulness
from finetune.vqa.models.base import VqaModel
from pretrain.commands.shared import ranks_if_launched
from pretrain.common.errors import InputError
from pretrain.corpora.columns import TableOptions


def main(options: Namespace) -> None:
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
