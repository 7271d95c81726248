"""Count what shards hold, and show what pretraining would make of it."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from pretrain.commands.flags import SHARDS_HELP
from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.common.errors import InputError
from pretrain.model.config import ModelConfig
from pretrain.model.tokenizer import Tokenizer
from pretrain.shards.catalog import manifest_at, shards_at
from pretrain.shards.damage import find_damage
from pretrain.shards.reader import Shards
from pretrain.shards.storage.location import Location, location_argument

log = logging.getLogger(__name__)

DEFAULT_TOKENIZER = ModelConfig.text_checkpoint
_EXAMPLES = 5
_FEWEST_TOKENS = 3


def _read_options(program: str, arguments: list[str]) -> Namespace:
    parser = Parser(program, __doc__)
    parser.add_argument("shards", type=location_argument, nargs="+", help=SHARDS_HELP)
    parser.add_argument("--verify", action="store_true", help="first read every byte, and name all damage")
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help=f"a recipe's model.text_checkpoint; {DEFAULT_TOKENIZER} by default",
    )
    parser.add_argument("--max_tokens", type=positive_int, default=ModelConfig.max_tokens, metavar="N")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--pictures", type=Path, metavar="DIR", help="draw a few samples into this folder")
    pictures = parser.add_argument_group("with --pictures")
    pictures.add_argument("--images", type=Path, metavar="DIR", help="some or all of the images")
    pictures.add_argument("--webdataset", "--parquet", nargs="+", metavar="FILES", help="or tars or Parquet")
    pictures.add_argument("--samples", type=positive_int, default=8, metavar="N", help="how many")
    options = parser.parse_args(arguments)
    if bool(options.pictures) != bool(options.images) + bool(options.webdataset):
        parser.error("shards hold no pixels, so --pictures goes with either --images or --webdataset")
    if options.max_tokens < _FEWEST_TOKENS:
        parser.error(f"--max_tokens must be at least {_FEWEST_TOKENS}, as it counts [CLS] and [SEP]")
    return options


def main(program: str, arguments: list[str]) -> None:
    options = _read_options(program, arguments)

    from pretrain.objectives import survey
    from pretrain.report.samples import draw_samples
    from pretrain.sharding.images import image_files_at

    verified = {"verified_bytes": _verify(options.shards)} if options.verify else {}
    shards = Shards(options.shards, allow_other_extractor=True)
    result = _contents(shards) | verified | (survey.region_figures(shards) if shards.image_count else {})
    if image_files := image_files_at(options.images, options.webdataset):
        paths = draw_samples(shards, image_files, options.pictures, options.samples)
        result["pictures"] = len(paths)
    examples = []
    if graphs := survey.sample_graphs(shards):
        result |= survey.graph_figures(graphs)
        if shards.extractor.vector_width:
            result |= survey.similarity_figures(shards)
        if tokenizer := _tokenizer(options.tokenizer):
            result |= survey.token_figures(graphs, tokenizer, options.max_tokens)
            examples = survey.masked_examples(graphs[:_EXAMPLES], tokenizer, options.max_tokens)

    if options.json:
        print_result(result | {"examples": examples}, as_json=True)
    else:
        print_result(result, as_json=False)
        for example in examples:
            _print_example(example)


def _verify(folders: Sequence[Location]) -> int:
    stored = [shard for folder in folders for shard in shards_at(folder, manifest_at(folder))]
    faults = []
    for fault in find_damage(stored):
        log.warning(fault)
        faults.append(fault)
    if faults:
        raise InputError(faults[0] + (f" (the first of {len(faults):,} faults)" if len(faults) > 1 else ""))
    return sum(shard.about.tar_bytes for shard in stored)


def _contents(shards: Shards) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for manifest in shards.manifests:
        counts.update(manifest.counts, shards=len(manifest.shards))
        skipped.update(manifest.skipped)
    extractor = shards.extractor
    return {
        **counts,
        "skipped": dict(skipped),
        "corpus": ", ".join(manifest.corpus for manifest in shards.manifests),
        "extractor": extractor.name,
        "extractor_identity": extractor.identity,
        "extractor_settings": extractor.settings | ({"boxes": "given"} if extractor.given_boxes else {}),
        "feature_width": extractor.feature_width,
        "class_count": extractor.class_count,
        "class_scores": extractor.class_scores,
        "parser_version": ", ".join(sorted({manifest.parser_version for manifest in shards.manifests})),
    }


def _tokenizer(name: str | None) -> Tokenizer | None:
    """Load the tokenizer. None if the default one is out of reach, as on a node without a network."""
    try:
        return Tokenizer.of_checkpoint(name or DEFAULT_TOKENIZER)
    except InputError as error:
        if name:
            raise
        log.warning("%s; for token counts and masked captions, give --tokenizer a folder", error)
        return None


def _print_example(example: dict[str, Any]) -> None:
    targets = ", ".join(f"{kind} {text!r}" for target in example["targets"] for kind, text in target.items())
    shown = {"caption": example["caption"], "masked": example["masked"], "targets": targets or "none"}
    print()
    print_result({name: " ".join(text.split()) for name, text in shown.items()}, as_json=False)
