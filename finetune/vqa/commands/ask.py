"""Answer a question about a photograph, and show the likeliest answers."""

import json
from pathlib import Path

from finetune.vqa.models.base import VqaModel
from finetune.vqa.pictures import attention_picture
from pretrain.commandline import Parser, positive_int
from pretrain.errors import InputError
from pretrain.files import reading
from pretrain.regions.images import load_image
from sgparse.safe_text import printable

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("model", type=Path, help="a fine-tuned model, such as VQA/model")
    parser.add_argument("photograph", type=Path)
    parser.add_argument("question")
    parser.add_argument(
        "--top", type=positive_int, default=5, metavar="N", help="answers to show; 5 by default"
    )
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the attended boxes into this file")
    parser.add_argument("--weights", help="those of the model's extractor, if they have moved")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)

    model = VqaModel.from_pretrained(options.model, extractor_weights=options.weights)
    if options.picture:
        _check_picture(options.picture, options.photograph, model)
    answers = model.answer(options.photograph, options.question, top=options.top)
    if options.picture:
        _draw_attention(options.picture, options.photograph, options.question, model)
    if options.json:
        print(json.dumps([{"answer": answer, "probability": share} for answer, share in answers.items()]))
    else:
        print("\n".join(f"{share:6.1%}  {printable(answer)}" for answer, share in answers.items()))


def _check_picture(picture: Path, photograph: Path, model: VqaModel) -> None:
    if not model.exposes_attention:
        raise InputError(f"--picture: a {model.architecture} model does not attend to regions")
    if picture.suffix.lower() not in _PICTURE_SUFFIXES:
        raise InputError(f"{picture}: the name must end in one of {', '.join(_PICTURE_SUFFIXES)}")
    if picture.exists() and photograph.exists() and picture.samefile(photograph):
        raise InputError(f"{picture}: is the photograph itself; choose another --picture")


def _draw_attention(picture: Path, photograph: Path, question: str, model: VqaModel) -> None:
    boxes, attention = model.sight.regions(photograph).boxes, model.output_for(photograph, question).attention
    assert attention is not None
    with reading(picture):
        attention_picture(load_image(photograph), boxes, attention[0, : len(boxes)].tolist()).save(picture)
