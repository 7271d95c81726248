"""The reference for every layout: one plain torch process."""

import numpy as np
import torch

from pretrain.engine.run.folder import Run
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PRETRAINING
from pretrain.task import pretraining_task


def plain_run(flags, steps=6):
    """No DeepSpeed, no accumulation: the whole batch at once."""
    recipe = read_recipe(PRETRAINING, flags)
    task, size, losses = pretraining_task(recipe, Run(recipe)), recipe.train.batch_size, []
    for step in range(1, steps + 1):
        batch = task.batches[np.arange((step - 1) * size, step * size)]
        terms = task.losses(task.module, batch)
        loss = sum(
            task.weights[name] * term.loss / max(1, batch.counts[name]) for name, term in terms.items()
        )
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(task.module.parameters(), recipe.optimizer.clip_norm)
        for group in task.optimizer.param_groups:
            group["lr"] = task.schedule(step)
        task.optimizer.step()
        task.optimizer.zero_grad()
        losses.append((loss.item(), norm.item()))
    return np.array(losses)
