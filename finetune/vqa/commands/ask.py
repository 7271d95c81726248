"""Answer a question about a photograph, and show the likeliest answers."""

from finetune.running import asked_model, asking_parser, print_shares, save_picture
from finetune.vqa.models.base import VqaModel
from finetune.vqa.pictures import attention_picture
from pretrain.commandline import positive_int
from pretrain.errors import InputError
from pretrain.regions.images import load_image


def main(program: str, arguments: list[str]) -> None:
    parser = asking_parser(program, __doc__, "question", draws="the attended boxes")
    parser.add_argument(
        "--top", type=positive_int, default=5, metavar="N", help="answers to show; 5 by default"
    )
    options = parser.parse_args(arguments)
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
