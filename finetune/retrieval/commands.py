"""`vil-finetune evaluate` and `ask`, for a retrieval model."""

from jsonargparse import Namespace

from finetune.retrieval.data import check_captioned
from finetune.retrieval.model import RetrievalModel
from finetune.running import asked_model, model_and_shards, report_figures, running
from pretrain.common.commandline import print_result
from pretrain.common.errors import InputError
from pretrain.evaluation.retrieval import retrieve

_LARGEST_POOL = 5000  # COCO's largest test; its scores take 500 MB


def evaluate(options: Namespace) -> None:
    if (pool := options.retrieval_images) > _LARGEST_POOL or not 0 <= options.seed < 2**63:
        raise InputError(
            f"--retrieval_images must be at most {_LARGEST_POOL}, and --seed from 0 to 2**63 - 1"
        )

    model, shards = model_and_shards(RetrievalModel, options)
    check_captioned(shards)
    with running(model) as ranks:
        figures = retrieve(model, shards, ranks, pool=pool, seed=options.seed, batch_size=options.batch_size)
        report_figures(figures, options, ranks)


def ask(options: Namespace) -> None:
    model = asked_model(RetrievalModel, options)
    print_result({"match": model.match(options.photograph, options.caption)}, options.json)
