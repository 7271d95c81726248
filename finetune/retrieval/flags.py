"""The flags of `vil-finetune`'s commands for a retrieval model."""

from finetune.flags import asking_parser, shards_parser
from pretrain.common.commandline import positive_int


def evaluate(program: str, arguments: list[str]) -> None:
    """Recall at 1, 5 and 10, of images and of captions, over every pair of a pool."""
    parser = shards_parser(program, evaluate.__doc__)
    parser.add_argument(
        "--retrieval_images",
        type=positive_int,
        default=1000,
        metavar="N",
        help="the pool, whose cost grows with its square; all the images if there are fewer",
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the pool")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.run("finetune.retrieval.commands:evaluate", arguments)


def ask(program: str, arguments: list[str]) -> None:
    """How well a caption fits a photograph, from 0 to 1."""
    asking_parser(program, ask.__doc__, "caption").run("finetune.retrieval.commands:ask", arguments)
