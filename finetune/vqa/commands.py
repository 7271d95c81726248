"""The two commands that VQA has beyond those of every task: `score` and `faithfulness`."""

import argparse
import json
from pathlib import Path

from finetune.cli import ModelCommand, print_metrics
from finetune.vqa import metric
from finetune.vqa.joining import read_annotated_results
from finetune.vqa.spec import add_annotated_questions
from pretrain.common.commandline import Parser
from pretrain.corpora.rows import TableOptions, add_table_flags

_RANKINGS = ["attention", "gradcam"]


def score(program: str, arguments: list[str]) -> None:
    """The official VQA accuracy of a results file, in percent."""
    parser = Parser(program, score.__doc__)
    parser.add_argument("results", type=Path, help="the JSON or the table that `predict` writes")
    parser.add_argument(
        "--annotations", type=Path, required=True, metavar="FILE", help="or questions with their answers"
    )
    parser.add_argument("--split", metavar="NAME", help="such as val or all, if the annotations have several")
    add_table_flags(parser, "image", "question", "answer", "question_id")
    parser.add_argument("--json", action="store_true", help="also gives the accuracy per question type")
    options = parser.parse_args(arguments)

    results = read_annotated_results(
        options.results, options.annotations, TableOptions.of(options), options.split
    )
    print_metrics(metric.score(*results), options.json)


def faithfulness(program: str, arguments: list[str]) -> None:
    """The accuracy that is left when only the top or bottom regions of a ranking are kept, in percent."""
    command = ModelCommand(program, faithfulness.__doc__, add_annotated_questions)
    command.add_argument("--ranking", nargs="+", choices=_RANKINGS, default=_RANKINGS, help="of the regions")
    command.add_argument("--keep", nargs="+", type=_percent, default=[10, 20], metavar="N", help="percent")
    command.parse(arguments)

    from finetune.vqa.faithfulness import accuracies_by_ranking
    from finetune.vqa.inference import VqaPredictor

    with command.running(VqaPredictor.model_class) as (options, model, shards, ranks):
        batches = VqaPredictor(model, options).read(shards, labelled=True)
        whole, rows = accuracies_by_ranking(model, batches, options, ranks)
        if ranks.is_main:
            model.report_cut(batches.texts)
            print(json.dumps({"all": whole, **rows}) if options.json else _as_text(whole, rows))


def _percent(text: str | float) -> float:
    if not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 100")
    return float(text)


def _as_text(whole: float, rows: dict[str, dict[str, float]]) -> str:
    columns = ["all", *(f"{part.replace('_', ' ')}%" for part in next(iter(rows.values())))]
    lines = ["regions kept" + "".join(f"{column:>12}" for column in columns)]
    for ranking, parts in rows.items():
        lines.append(f"{ranking:<12}" + "".join(f"{value:12.2f}" for value in (whole, *parts.values())))
    return "\n".join(lines)
