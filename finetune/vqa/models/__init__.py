"""The VQA models, a file each. docs/vqa-models.md shows how to add one.

Inputs are packed as in pretrain.model, whose letters apply here too, with these beside them:

    K  the most regions of any image in the batch     A  answers
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finetune.vqa.models.base import VqaModel

ARCHITECTURES = {
    "ernie-vil": "finetune.vqa.models.ernie_vil:ErnieVilVqa",
    "butd": "finetune.vqa.models.butd:Butd",
    "updn": "finetune.vqa.models.updn:UpDn",
    "mcan": "finetune.vqa.models.mcan:Mcan",
    "question-only": "finetune.vqa.models.question_only:QuestionOnly",
}


def model_class(architecture: str) -> type["VqaModel"]:
    return pkgutil.resolve_name(ARCHITECTURES[architecture])
