"""`vil-finetune evaluate`, for a VQA model."""

from jsonargparse import Namespace

from finetune.running import model_and_shards
from finetune.vqa.batches import VqaBatches
from finetune.vqa.commands.score import print_scores
from finetune.vqa.examples import ImageFinder, read_examples
from finetune.vqa.inference import best_answers
from finetune.vqa.metric import score
from finetune.vqa.models.base import VqaModel
from pretrain.commands.shared import ranks_if_launched
from pretrain.corpora.columns import TableOptions
from pretrain.engine.run.evaluations import record_evaluation


def main(options: Namespace) -> None:
    model, shards = model_and_shards(VqaModel, options)
    annotations = [options.annotations] if options.annotations else []
    examples = read_examples([options.questions], annotations, ImageFinder(shards), TableOptions.of(options))
    batches = VqaBatches(shards, model.packer, examples.texts, examples.images)
    with ranks_if_launched() as ranks:
        answers = best_answers(model, batches, ranks, options.batch_size)
        if ranks.is_main:
            scores = score(list(zip(answers, examples.annotations, strict=True)))
            print_scores(scores, options.json)
            record_evaluation(
                options.model, vars(options), {key: scores[key] for key in ("overall", "per_answer_type")}
            )
