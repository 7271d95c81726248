"""Fine-tune for VQA. Dotted flags override the recipe; the same command with the same --out resumes."""

from finetune.recipes.reader import read_vqa_recipe
from finetune.task import vqa_task
from pretrain.engine.run import Run


def main(program: str, arguments: list[str]) -> None:
    recipe = read_vqa_recipe(program, __doc__, arguments)
    run = Run(recipe)
    task = vqa_task(recipe, run)

    # DeepSpeed takes seconds to import, so it waits until the input is known good.
    from pretrain.engine.loop import launch

    launch(task, run)
