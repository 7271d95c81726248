"""Pretrain a model. Dotted flags override the recipe; the same command with the same --out resumes."""

from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PretrainingRecipe


def main(program: str, arguments: list[str]) -> None:
    recipe = read_recipe(PretrainingRecipe, "pretrain.recipes", program, __doc__, arguments)

    # torch and DeepSpeed take seconds to import, so each waits until the input before it is known good.
    from pretrain.task import open_run, pretraining_task

    run = open_run(recipe)
    task = pretraining_task(recipe, run)

    from pretrain.engine.loop import launch

    launch(task, run)
