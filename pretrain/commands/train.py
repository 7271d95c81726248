"""Pretrain a model. Dotted flags override the recipe; the same command with the same --out resumes."""

from pretrain.engine.command import Builders, run_command
from pretrain.recipes.reader import read_recipe
from pretrain.recipes.schema import PretrainingRecipe


def main(program: str, arguments: list[str]) -> None:
    recipe = read_recipe(PretrainingRecipe, "pretrain.recipes", program, __doc__, arguments)
    run_command(program, "pretrain", recipe, arguments, _builders)


def _builders() -> Builders:
    from pretrain.task import open_run, pretraining_task

    return open_run, pretraining_task
