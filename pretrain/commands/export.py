"""Copy the model out of a checkpoint, once its checksums hold. It serves pretraining and VQA runs alike."""

from pathlib import Path

from pretrain.commandline import Parser
from pretrain.engine.run.checkpoints import export_model, find_checkpoint, list_checkpoints
from pretrain.errors import InputError


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("checkpoint", type=Path, help="RUN/checkpoints/step-N, or RUN for its newest")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options = parser.parse_args(arguments)

    checkpoint = find_checkpoint(
        [options.checkpoint, *list_checkpoints(options.checkpoint)][-1], model_only=True
    )
    if options.out.exists() and (not options.out.is_dir() or any(options.out.iterdir())):
        raise InputError(f"{options.out}: is not empty; choose another --out")
    export_model(checkpoint, options.out.resolve())
    print(options.out)
