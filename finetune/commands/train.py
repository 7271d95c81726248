"""Fine-tune for VQA. Dotted flags override the recipe; the same command with the same --out resumes."""

from finetune.recipes.schema import VqaRecipe
from pretrain.recipes.reader import read_recipe


def main(program: str, arguments: list[str]) -> None:
    recipe = read_recipe(VqaRecipe, "finetune.recipes", program, __doc__, arguments)

    # torch and DeepSpeed take seconds to import, so each waits until the input before it is known good.
    from finetune.task import vqa_task
    from pretrain.task import open_run

    run = open_run(recipe)
    task = vqa_task(recipe, run)

    from pretrain.engine.loop import launch

    launch(task, run)
