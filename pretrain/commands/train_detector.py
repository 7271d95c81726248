"""Train the bottom-up detector on Visual Genome's objects and attributes. The same --out resumes."""

from pretrain.engine.command import Builders, run_command
from pretrain.recipes.reader import read_recipe
from pretrain.regions.bottom_up.recipes.schema import DetectorRecipe


def main(program: str, arguments: list[str]) -> None:
    recipe = read_recipe(DetectorRecipe, "pretrain.regions.bottom_up.recipes", program, __doc__, arguments)
    run_command(program, "pretrain", recipe, arguments, _builders)


def _builders() -> Builders:
    from pretrain.engine.run import Run
    from pretrain.regions.bottom_up.training.task import detector_task

    return Run, detector_task
