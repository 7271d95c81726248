"""The flags of `vil-finetune`'s commands for a VCR model."""

from pathlib import Path

from finetune.flags import asking_parser, shards_parser
from pretrain.common.commandline import Parser
from pretrain.corpora.columns import add_table_flags
from pretrain.shards.storage.location import location_argument


def evaluate(program: str, arguments: list[str]) -> None:
    """The percent of questions with the right answer (q_a), the right rationale (qa_r), and both (q_ar)."""
    parser = _parser(program, evaluate.__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.run("finetune.vcr.commands:evaluate", arguments)


def predict(program: str, arguments: list[str]) -> None:
    """Write the probability of every choice, in the layout of VCR's leaderboard. No labels are read."""
    parser = _parser(program, predict.__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv, .tsv or .jsonl")
    parser.run("finetune.vcr.commands:predict", arguments)


def ask(program: str, arguments: list[str]) -> None:
    """Choose among answers to a question about a photograph, or among rationales for one answer."""
    parser = asking_parser(program, ask.__doc__, "question")
    parser.add_argument("--choices", nargs="+", required=True, metavar="TEXT")
    parser.add_argument("--answer", metavar="TEXT", help="makes the choices rationales for this answer")
    parser.run("finetune.vcr.commands:ask", arguments)


def _parser(program: str, about: str | None) -> Parser:
    parser = shards_parser(program, about)
    parser.add_argument(
        "--questions", type=Path, required=True, metavar="FILE", help="VCR's, A-OKVQA's, or a table"
    )
    parser.add_argument(
        "--object_shards", type=location_argument, nargs="+", help="the images at the metadata's boxes"
    )
    parser.add_argument(
        "--shuffle_images", action="store_true", help="show each question another's image, as a control"
    )
    add_table_flags(parser, "image", "question", "choices", "answer")
    return parser
