"""Run under `deepspeed`: many short VQA trainings in one launch, which takes far longer than they do."""

import gc
import json
import sys
from pathlib import Path

from finetune.vqa.spec import VQA
from finetune.vqa.task import vqa_task
from pretrain.common.errors import InputError
from pretrain.engine.fit import train
from pretrain.engine.run.folder import Run
from pretrain.engine.zero.setup import joined_ranks
from pretrain.recipes.reader import read_recipe

if __name__ == "__main__":
    with joined_ranks() as ranks:
        for flags in json.loads(Path(sys.argv[-1]).read_text()):
            recipe = read_recipe(VQA, flags)
            gc.freeze()  # DeepSpeed collects garbage often as it starts, which then takes no time
            run = Run(recipe)
            try:
                train(vqa_task(recipe, run), run, ranks)
            except InputError as error:
                run.folder.with_name(f"{run.folder.name}-error-{ranks.rank}").write_text(str(error))
            ranks.gather(None)
