"""`match` and `embed`: a model's result for each pair of an image and a caption."""

from pathlib import Path

from pretrain.commands.flags import add_model_and_images
from pretrain.common.commandline import Parser, print_result
from pretrain.common.errors import InputError
from pretrain.corpora.rows import TableOptions, add_table_flags
from pretrain.inference.outputs import TABLE_SUFFIXES, prepare_destination


def match(program: str, arguments: list[str]) -> None:
    """Score a table of images and captions: add the probability of a match, and the vectors' similarity."""
    _measure_pairs(Parser(program, match.__doc__), arguments, matching=True)


def embed(program: str, arguments: list[str]) -> None:
    """Write each pair's image, caption and fused vector: for the shards' own captions, or a table's."""
    _measure_pairs(Parser(program, embed.__doc__), arguments, matching=False)


def _measure_pairs(parser: Parser, arguments: list[str], *, matching: bool) -> None:
    suffixes = TABLE_SUFFIXES if matching else (".npz",)
    add_model_and_images(parser)
    parser.add_argument("--captions", type=Path, required=matching, metavar="FILE", help="a table of pairs")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=" or ".join(suffixes))
    add_table_flags(parser, "image", "caption")
    options = parser.parse_args(arguments)
    if bool(options.shards) == bool(options.images):
        raise InputError("give either --shards or --images")
    prepare_destination(options.out, suffixes, [options.captions, options.model, *(options.shards or [])])
    if options.images and not options.captions:
        parser.error("a vector is that of a pair, so --images needs --captions")

    from pretrain.inference.images import images_for
    from pretrain.inference.loop import running
    from pretrain.inference.scorer import Scorer
    from pretrain.inference.table import PairTable
    from pretrain.model.pairs import fused_vectors, match_probabilities

    model = Scorer.from_pretrained(options.model, extractor_weights=options.weights)
    model.require_trained("matching_decoder" if matching else "backbone.text_pooler")
    images = images_for(model, options)
    if options.captions:
        work = PairTable.of_captions(options.captions, TableOptions.of(options), whole_rows=matching)
    else:
        work = PairTable.of_shards(images)
    with running(model, options.precision) as ranks:
        measure = match_probabilities if matching else fused_vectors
        similarity = matching and model.has_vectors
        counts = work.predict(model, measure, images, ranks, options.batch_size, similarity=similarity)
        if not ranks.is_main:
            return
        if matching:
            columns = ["match", "similarity"] if similarity else ["match"]
            work.write(options.out, columns, lambda result: [float(f"{value:.7g}") for value in result])
        else:
            work.write_vectors(options.out, model.config.co_width)
        print_result(counts, options.json)
