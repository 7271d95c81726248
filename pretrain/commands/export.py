"""Copy the model out of a checkpoint, once its checksums hold, and write its model card."""

from pathlib import Path

from pretrain.commandline import Parser
from pretrain.engine.run.checkpoints import export_model, find_checkpoint, list_checkpoints
from pretrain.files import require_empty


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("checkpoint", type=Path, help="RUN/checkpoints/step-N, or RUN for its newest")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options = parser.parse_args(arguments)

    from pretrain.engine.run.card import card_sections
    from pretrain.model_card import write_card

    checkpoint = find_checkpoint(
        [options.checkpoint, *list_checkpoints(options.checkpoint)][-1], model_only=True
    )
    require_empty(options.out)
    export_model(checkpoint, options.out.resolve())
    write_card(options.out, card_sections(checkpoint))
    print(options.out)
