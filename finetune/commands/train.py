"""Fine-tune for VQA. Dotted flags override the recipe; the same command with the same --out resumes."""

from finetune.vqa.recipes.reader import read_vqa_recipe
from finetune.vqa.task import vqa_task
from pretrain.engine.command import run_command
from pretrain.engine.run.folder import Run


def main(program: str, arguments: list[str]) -> None:
    recipe = read_vqa_recipe(program, __doc__, arguments)
    run_command(program, "finetune", recipe, arguments, lambda: (Run, vqa_task))
