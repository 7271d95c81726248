"""`import` and `export`, which each write a model's folder."""

import logging
from pathlib import Path

from pretrain.common.commandline import Parser
from pretrain.common.files import reading, require_empty
from pretrain.corpora.lists import read_answers
from pretrain.engine.run.checkpoints import export_model, find_checkpoint, list_checkpoints
from pretrain.regions.catalog import NAME_SETTINGS, build_extractor

log = logging.getLogger(__name__)

_HEADS = ("vqa", "retrieval", "grounding", "vcr", "none")
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80")  # a zip archive, or before PyTorch 1.6 a pickle


def export(program: str, arguments: list[str]) -> None:
    """Copy the model out of a checkpoint, once its checksums hold, and write its model card."""
    parser = Parser(program, export.__doc__)
    parser.add_argument("checkpoint", type=Path, help="RUN/checkpoints/step-N, or RUN for its newest")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    options = parser.parse_args(arguments)

    from pretrain.common.model_card import write_card
    from pretrain.engine.run.results import card_sections

    checkpoint = find_checkpoint(
        [options.checkpoint, *list_checkpoints(options.checkpoint)][-1], model_only=True
    )
    require_empty(options.out)
    export_model(checkpoint, options.out.resolve())
    write_card(options.out, card_sections(checkpoint))
    print(options.out)


def import_(program: str, arguments: list[str]) -> None:
    """Turn Baidu's ERNIE-ViL, as released or fine-tuned, or VOLTA's ViLBERT into a model of ours."""
    parser = Parser(program, import_.__doc__)
    parser.add_argument("source", type=Path, help="an archive, its folder, a folder step_N, or VOLTA's file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument("--config", type=Path, metavar="FILE", help="its JSON, if the source holds none")
    parser.add_argument("--vocabulary", type=Path, metavar="FILE", help="its vocab.txt, likewise")
    parser.add_argument("--head", choices=_HEADS, help="if it has several, or to leave one out")
    parser.add_argument("--answers", type=Path, metavar="FILE", help="of a VQA head: trainval_label2ans.pkl")
    regions = parser.add_mutually_exclusive_group()
    regions.add_argument("--features_name", default="bottom-up", metavar="NAME", help="as given to `shard`")
    regions.add_argument("--detector", type=Path, metavar="WEIGHTS", help="bottom-up's, to read image files")
    parser.add_argument("--class_names", type=Path, metavar="FILE", help="of that detector")
    parser.add_argument("--attribute_names", type=Path, metavar="FILE", help="likewise")
    options = parser.parse_args(arguments)
    source, names = options.source, {name: options[name] for name in NAME_SETTINGS if options[name]}
    if names and not options.detector:
        parser.error(f"--{min(names)} goes only with --detector")
    require_empty(options.out)

    from pretrain.importing.ernie_vil import import_ernie_vil
    from pretrain.importing.volta import import_volta

    if source.is_dir() or not _is_pytorch_file(source):
        answers = read_answers(options.answers) if options.answers else []
        model = import_ernie_vil(source, options.config, options.vocabulary, answers, options.head)
    elif not options.config or options.head or options.answers:
        parser.error(
            f"{source}: VOLTA's needs --config, such as vilbert_base.json, and no --head or --answers"
        )
    else:
        model = import_volta(source, options.config, options.vocabulary)
    extractor = model.imported_features(options.features_name)
    if options.detector:
        extractor = build_extractor("bottom-up", {"weights": str(options.detector.resolve()), **names}).info
        model.fit_to_detector(extractor)
    model.save(options.out.resolve(), extractor)
    lack = "; it has no pretraining heads, and serves --init and `embed`" if "heads" in model.head else ""
    log.info("a %s model that takes regions from %s%s", model.kind, extractor, lack)
    print(options.out)


def _is_pytorch_file(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(4).startswith(_PYTORCH_STARTS)
