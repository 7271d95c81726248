"""`vil-finetune evaluate` and `ask`, for a retrieval model."""

from finetune.retrieval.model import RetrievalModel
from finetune.retrieval.task import check_captioned
from finetune.running import asked_model, asking_parser, model_and_shards, report_figures, running
from pretrain.commandline import Parser, positive_int, print_result
from pretrain.commands.shared import add_model_and_shards
from pretrain.evaluation.retrieval import retrieve

_LARGEST_POOL = 5000  # COCO's largest test; its scores take 500 MB


def evaluate(program: str, arguments: list[str]) -> None:
    """Recall at 1, 5 and 10, of images and of captions, over every pair of a pool."""
    parser = Parser(program, evaluate.__doc__)
    add_model_and_shards(parser)
    parser.add_argument(
        "--retrieval_images",
        type=positive_int,
        default=1000,
        metavar="N",
        help="the pool, whose cost grows with its square; all the images if there are fewer",
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the pool")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    if (pool := options.retrieval_images) > _LARGEST_POOL or not 0 <= options.seed < 2**63:
        parser.error(f"--retrieval_images must be at most {_LARGEST_POOL}, and --seed from 0 to 2**63 - 1")

    model, shards = model_and_shards(RetrievalModel, options)
    check_captioned(shards)
    with running(model) as ranks:
        figures = retrieve(model, shards, ranks, pool=pool, seed=options.seed, batch_size=options.batch_size)
        report_figures(figures, options, ranks)


def ask(program: str, arguments: list[str]) -> None:
    """How well a caption fits a photograph, from 0 to 1."""
    options = asking_parser(program, ask.__doc__, "caption").parse_args(arguments)
    model = asked_model(RetrievalModel, options)
    print_result({"match": model.match(options.photograph, options.caption)}, options.json)
