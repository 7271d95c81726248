"""The official VQA accuracy of a model on annotated questions, in percent: `predict` and `score` at once."""

from pathlib import Path

from finetune.running import model_and_shards
from finetune.vqa.batches import VqaBatches
from finetune.vqa.commands.score import print_scores
from finetune.vqa.examples import ImageFinder, read_examples
from finetune.vqa.inference import best_answers
from finetune.vqa.metric import score
from finetune.vqa.models.base import VqaModel
from pretrain.commandline import Parser
from pretrain.commands.shared import add_model_and_shards, ranks_if_launched
from pretrain.corpora.columns import TableOptions, add_table_flags
from pretrain.engine.run.evaluations import record_evaluation


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    add_model_and_shards(parser)
    parser.add_argument("--questions", type=Path, required=True, metavar="FILE")
    parser.add_argument("--annotations", type=Path, metavar="FILE", help="unless the questions have answers")
    add_table_flags(parser, "image", "question", "answer", "question_id")
    parser.add_argument("--json", action="store_true", help="also gives the accuracy per question type")
    options = parser.parse_args(arguments)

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
