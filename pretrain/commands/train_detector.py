"""Train the bottom-up detector on Visual Genome's objects and attributes. The same --out resumes."""

from pretrain.detector.recipes.schema import DetectorRecipe
from pretrain.engine.command import Builders, run_command
from pretrain.recipes.reader import read_recipe


def main(program: str, arguments: list[str]) -> None:
    recipe = read_recipe(DetectorRecipe, "pretrain.detector.recipes", program, __doc__, arguments)
    run_command(program, "pretrain", recipe, arguments, _builders)


def _builders() -> Builders:
    from pretrain.detector.task import detector_task
    from pretrain.engine.run.folder import Run

    return Run, detector_task
