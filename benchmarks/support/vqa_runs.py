"""Many small VQA runs in one process, which spares each the start of torch and DeepSpeed."""

import gc
import json
import sys
from pathlib import Path
from typing import Any

from finetune.data import find_examples
from finetune.vqa.data import VqaBatches
from finetune.vqa.joining import read_annotated_questions
from finetune.vqa.models.base import VqaModel
from finetune.vqa.spec import VQA
from finetune.vqa.task import vqa_task
from pretrain.engine.fit import train
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.folder import METRICS_FILE, Run
from pretrain.recipes.reader import read_recipe
from pretrain.shards.reader import Shards


def trained(ranks: Ranks, *flags: object) -> Path:
    """The exported model of `vil-finetune train` with these flags. A finished run is not repeated."""
    recipe = read_recipe(VQA, flags)
    print(recipe.out, file=sys.stderr)
    gc.freeze()  # DeepSpeed collects garbage often as it starts, which then takes no time
    run = Run(recipe)
    return train(vqa_task(recipe, run), run, ranks)


def metrics_of(model: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in model.with_name(METRICS_FILE).read_text().splitlines()]


def accuracy(folder: Path, shards: Path, questions: Path) -> float:
    model, stored = VqaModel.from_pretrained(folder), Shards([shards])
    examples = find_examples(read_annotated_questions(questions, None), stored, questions, None, True)
    batches, ranks = VqaBatches(stored, model, examples), Ranks.alone()
    return batches.score(batches.predict(model.to(ranks.device), ranks, 256))["overall"]
