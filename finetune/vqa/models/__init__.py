"""The VQA models. docs/extending.md shows how to add one.

Inputs are packed as in pretrain.model, whose letters apply here too, with these beside them:

    K  the most regions of any image in the batch     A  answers
"""

from typing import TYPE_CHECKING

from pretrain.common import plugins

if TYPE_CHECKING:
    from finetune.vqa.models.base import VqaModel

ARCHITECTURES = {
    "ernie-vil": "finetune.vqa.models.ernie_vil:ErnieVilVqa",
    "butd": "finetune.vqa.models.bottom_up:Butd",
    "updn": "finetune.vqa.models.bottom_up:UpDn",
    "mcan": "finetune.vqa.models.mcan:Mcan",
    "question-only": "finetune.vqa.models.words:QuestionOnly",
}


def architectures() -> plugins.Table:
    return plugins.with_plugins("vqa_models", ARCHITECTURES)


def model_class(architecture: str, source: object = None) -> type["VqaModel"]:
    return plugins.load("VQA model", architecture, architectures(), source)
