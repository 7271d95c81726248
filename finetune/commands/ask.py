"""Answer a question about a photograph, and show the likeliest answers."""

import json
from pathlib import Path

from finetune.inference import likeliest_answers
from finetune.model import VqaModel
from pretrain.commandline import Parser, positive_int
from pretrain.errors import InputError
from pretrain.regions.catalog import extractor_of_model


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("model", type=Path, help="a fine-tuned model, such as VQA/model")
    parser.add_argument("photograph", type=Path)
    parser.add_argument("question")
    parser.add_argument(
        "--top", type=positive_int, default=5, metavar="N", help="answers to show; 5 by default"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    # Bytes that the shell could not decode arrive as surrogates, which the tokenizer refuses.
    question = options.question.encode(errors="replace").decode()
    if not question.strip():
        raise InputError("the question is empty")

    model = VqaModel.from_pretrained(options.model)
    [regions] = extractor_of_model(options.model, model.extractor).extract([options.photograph])
    if isinstance(regions, InputError):
        raise regions
    answers = likeliest_answers(model, regions, question, options.top)
    if options.json:
        print(json.dumps([{"answer": answer, "probability": share} for answer, share in answers.items()]))
    else:
        print("\n".join(f"{share:6.1%}  {answer}" for answer, share in answers.items()))
