"""`vil-finetune ask`, for a VQA model."""

from jsonargparse import Namespace

from finetune.running import asked_model, print_shares, save_picture
from finetune.vqa.models.base import VqaModel
from finetune.vqa.pictures import attention_picture
from pretrain.common.errors import InputError
from pretrain.regions.images import load_image


def main(options: Namespace) -> None:
    model, photograph = asked_model(VqaModel, options), options.photograph
    if options.picture:
        if not model.exposes_attention:
            raise InputError(f"--picture: a {model.architecture} model does not attend to regions")
        boxes = model.sight.regions(photograph).boxes
        attention = model.output_for(photograph, options.question).attention
        assert attention is not None
        picture = attention_picture(load_image(photograph), boxes, attention[0, : len(boxes)].tolist())
        save_picture(picture, options.picture)
    print_shares(model.answer(photograph, options.question, top=options.top), "answer", options.json)
