"""Run under `deepspeed`: many short VQA trainings in one launch, which takes far longer than they do."""

import gc
import json
import sys
from pathlib import Path

from finetune.recipes.reader import read_vqa_recipe
from finetune.task import vqa_task
from pretrain.engine.launcher import joined_ranks
from pretrain.engine.loop import train
from pretrain.engine.run import Run

if __name__ == "__main__":
    with joined_ranks() as ranks:
        for flags in json.loads(Path(sys.argv[-1]).read_text()):
            recipe = read_vqa_recipe("case", "", flags)
            gc.freeze()  # DeepSpeed collects garbage often as it starts, which then takes no time
            run = Run(recipe)
            train(vqa_task(recipe, run), run, ranks)
            ranks.gather(None)
