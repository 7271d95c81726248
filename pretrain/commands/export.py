"""Copy the model out of a checkpoint, once its checksums hold, and write its model card."""

from pathlib import Path

from pretrain.common.commandline import Parser
from pretrain.common.files import require_empty
from pretrain.engine.run.checkpoints import export_model, find_checkpoint, list_checkpoints


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("checkpoint", type=Path, help="RUN/checkpoints/step-N, or RUN for its newest")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options = parser.parse_args(arguments)

    from pretrain.common.model_card import write_card
    from pretrain.engine.run.export import card_sections

    checkpoint = find_checkpoint(
        [options.checkpoint, *list_checkpoints(options.checkpoint)][-1], model_only=True
    )
    require_empty(options.out)
    export_model(checkpoint, options.out.resolve())
    write_card(options.out, card_sections(checkpoint))
    print(options.out)
