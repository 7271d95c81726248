"""Count the images, captions and scene-graph nodes in shards."""

from collections import Counter
from pathlib import Path

from pretrain.commandline import Parser, print_result
from pretrain.shards.reader import Shards


def main(program: str, arguments: list[str]) -> None:
    parser = Parser(program, __doc__)
    parser.add_argument("shards", type=Path, nargs="+", help="one shard set or several")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)

    shards = Shards(options.shards)
    counts: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for manifest in shards.manifests:
        counts.update(manifest.counts, shards=len(manifest.shards))
        skipped.update(manifest.skipped)
    extractor = shards.extractor
    result = {
        **counts,
        "skipped": dict(skipped),
        "corpus": ", ".join(manifest.corpus for manifest in shards.manifests),
        "extractor": extractor.name,
        "extractor_identity": extractor.identity,
        "extractor_settings": extractor.settings,
        "feature_width": extractor.feature_width,
        "class_count": extractor.class_count,
        "class_scores": extractor.class_scores,
        "parser_version": ", ".join(sorted({manifest.parser_version for manifest in shards.manifests})),
    }
    print_result(result, options.json)
