"""`index`, `search` and `classify`: the commands that find and label images by their vectors."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from pretrain.commands.flags import add_model_and_images, cosine
from pretrain.common.commandline import Parser, flag_groups, positive_int, print_result, split_flag
from pretrain.common.environment import keep_freed_memory
from pretrain.common.errors import InputError
from pretrain.common.files import to_json
from pretrain.corpora.records import Record
from pretrain.corpora.rows import TableOptions, add_table_flags, columns_for
from pretrain.corpora.tables import read_table
from pretrain.corpora.text import head_of, read_lines
from pretrain.inference.outputs import PICTURE_SUFFIXES, TABLE_SUFFIXES, prepare_destination, write_table
from sgparse.safe_text import printable

if TYPE_CHECKING:
    from pretrain.inference.index import Index
    from pretrain.inference.search import Hit

log = logging.getLogger(__name__)

_TABLE_SUFFIXES = {*TABLE_SUFFIXES, ".json", ".parquet"}
_MOST_DRAWN = 100


def _parser(program: str, description: str | None, *, reads_index: bool = True) -> Parser:
    parser = Parser(program, f"{description} The model may be `siglip`, which needs no training.")
    add_model_and_images(parser)
    if reads_index:
        parser.add_argument("--index", type=Path, metavar="DIR", help="the vectors that `index` wrote")
    return parser


def _require_one(parser: Parser, options: Namespace, *flags: str) -> None:
    if sum(options[flag.lstrip("-")] is not None for flag in flags) != 1:
        parser.error(f"give one of {', '.join(flags[:-1])} and {flags[-1]}")


def _read_sentences(path: Path, options: TableOptions) -> list[str]:
    """Read a file's lines, or a table's captions. Only the suffix tells which, as sentences have commas."""
    if _TABLE_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes):
        head_of(path, options.encoding)  # refuses what is no text
        texts: Iterator[str] = map(str.strip, read_lines(path, options.encoding))
    else:
        rows = read_table(path, columns_for("caption"), options)
        texts = (text for row in rows for text in row.texts("caption"))
    if not (found := list(filter(None, texts))):
        raise InputError(f"{path}: holds no text")
    return found


def _load(options: Namespace, index: "Index | None") -> Any:
    """Load the model, and check that the index is its own."""
    from pretrain.inference.scorer import load_embedder

    if options.images:
        keep_freed_memory()
    encoder = index.manifest.dual_encoder if index else None
    model = load_embedder(options.model, options.weights, options.shards, encoder)
    if index:
        index.check_model(model)
    return model


def index(program: str, arguments: list[str]) -> None:
    """Write a vector for each image of a folder or of shards. Run it again to resume or to add more."""
    parser = _parser(program, index.__doc__, reads_index=False)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="new, or an index to add to")
    options = parser.parse_args(arguments)
    _require_one(parser, options, "--shards", "--images")

    from pretrain.inference.images import images_for
    from pretrain.inference.index import Index
    from pretrain.inference.indexing import update_index
    from pretrain.inference.loop import running

    model = _load(options, Index.open(options.out) if Index.exists(options.out) else None)
    model.require_vectors()
    images = images_for(model, options, any_name=False)
    with running(model, options.precision) as ranks:
        counts = update_index(options.out, model, images, ranks, options.batch_size)
        if ranks.is_main:
            print_result(counts, options.json)


def _search_options(program: str, arguments: list[str]) -> Namespace:
    parser = _parser(program, search.__doc__)
    # argparse would not find an optional sentence after the flags, so it is optional only where it must be.
    flags = {split_flag(group)[0] for group in flag_groups(arguments)[1:]}
    parser.add_argument("sentence", nargs="?" if flags & {"--sentences", "--like"} else None)
    parser.add_argument("--sentences", type=Path, metavar="FILE", help="in its place: one a line, or a table")
    add_table_flags(parser, "caption")
    parser.add_argument("--like", type=Path, metavar="FILE", help="in its place: an image")
    parser.add_argument("--top", type=positive_int, default=10, metavar="N", help="images to show")
    parser.add_argument("--min_similarity", type=cosine, metavar="COSINE", help="show none below it")
    parser.add_argument(
        "--rerank",
        type=positive_int,
        metavar="N",
        help="order the best N again with the matching head; only where `evaluate --rerank` shows a gain",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=" or ".join(TABLE_SUFFIXES))
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw them, from --images, on a sheet")
    options = parser.parse_args(arguments)
    _require_one(parser, options, "sentence", "--sentences", "--like")
    has_regions = options.images or options.shards
    if not has_regions and not options.index:
        parser.error("give --index, --shards or --images")
    if options.rerank and not has_regions:
        parser.error("an index holds no regions, so --rerank needs --shards or --images")
    if options.rerank and options.like:
        parser.error("the matching head reads a text, so --rerank does not go with --like")
    if options.picture and not options.images:
        parser.error("only a folder holds pixels, so --picture needs --images")
    if options.picture and options.sentences:
        parser.error("--picture draws one query, and does not go with --sentences")
    inputs = _inputs(options, options.sentences, options.like, options.images)
    for path, suffixes in ((options.picture, PICTURE_SUFFIXES), (options.out, TABLE_SUFFIXES)):
        if path:
            prepare_destination(path, suffixes, inputs)
    return options


def _inputs(options: Namespace, *files: Path | None) -> list[object]:
    return [options.model, options.index, *(options.shards or []), *files]


def search(program: str, arguments: list[str]) -> None:
    """Rank images for a sentence, for each sentence of a file, or by their likeness to an image."""
    options = _search_options(program, arguments)
    texts = _read_sentences(options.sentences, TableOptions.of(options)) if options.sentences else []

    import torch

    from pretrain.inference.images import images_for
    from pretrain.inference.index import Index
    from pretrain.inference.loop import running
    from pretrain.inference.search import (
        ImageVectors,
        add_matches,
        check_namesakes,
        rerank,
        search_by_matching,
    )
    from pretrain.model.arguments import checked_text
    from pretrain.model.embedder import Siglip

    if options.sentence is not None:
        texts = [checked_text(options.sentence, "sentence")]
    stored = Index.open_finished(options.index) if options.index else None
    model = _load(options, stored)
    if options.like or options.min_similarity is not None or options.rerank:
        model.require_vectors()
    if options.rerank and isinstance(model, Siglip):
        raise InputError("siglip has no matching head to --rerank with")
    if options.rerank or not model.has_vectors:
        model.require_trained("matching_decoder")
    if options.rerank:
        _require_gain_from_reranking(options.model, options.rerank)
    wants_match = texts and (options.json or options.out) and not stored and model.has_matching_head
    images: Any = images_for(model, options, any_name=False) if options.rerank or not stored else None
    with running(model, options.precision) as ranks:
        if model.has_vectors:
            queries = model.embed_images([options.like]) if options.like else model.embed_texts(texts)
            vectors = ImageVectors(model, stored or images, ranks, options.batch_size)
            found = vectors.nearest(torch.from_numpy(queries), max(options.top, options.rerank or 0))
            if options.min_similarity is not None:
                found = [[hit for hit in own if hit.similarity >= options.min_similarity] for own in found]
            if options.rerank or wants_match:
                add_matches(model, texts, found, images, ranks, options.batch_size, stored)
        else:
            found = search_by_matching(model, texts, images, ranks, options.batch_size, options.top)
        if not ranks.is_main:
            return
        if options.rerank:
            found = [rerank(own, options.rerank, model.logit_scale) for own in found]
        found = [own[: options.top] for own in found]
        if options.picture and stored:
            check_namesakes(model, found[0][:_MOST_DRAWN], stored, options.images)
        _show(found, texts, options)


def _require_gain_from_reranking(model: Path, count: int) -> None:
    """Refuse to rerank unless it raised the recall of these weights in every evaluation on new images."""
    from pretrain.engine.run.results import read_evaluations

    trials = {
        flags: (figures["image_retrieval.r1"], figures["vectors_image_retrieval.r1"])
        for flags, figures in read_evaluations(model).items()
        if figures.get("retrieval_pool.reranked") == count
        and "image_retrieval.r1" in figures
        and not (figures.get("images_seen_in_training") or figures.get("images_seen_at_least"))
    }
    if not trials:
        raise InputError(
            f"{model}: no evaluation in its run's folder shows that --rerank {count} helps; first run"
            f" `evaluate RUN/model --rerank {count}` on shards that it was not trained on"
        )
    for flags, (reranked, plain) in trials.items():
        if reranked <= plain:
            raise InputError(
                f"{model}: --rerank {count} gave an R@1 of {reranked:.1%}, and its vectors alone {plain:.1%}"
                f" (evaluate {flags}); search without it"
            )


def _show(found: Sequence[Sequence["Hit"]], texts: Sequence[str], options: Namespace) -> None:
    from pretrain.report.samples import draw_contact_sheet

    queries = [{"sentence": text} for text in texts] if options.sentences else [{}]
    rows = [query | hit.as_row() for query, own in zip(queries, found, strict=True) for hit in own]
    if not rows:
        log.warning("no image reaches --min_similarity %s", options.min_similarity)
    if options.out:
        header = list(rows[0]) if rows else [*queries[0], "image", "similarity"]
        write_table(options.out, header, ([row.get(name) for name in header] for row in rows))
    if options.json:
        print(to_json(rows))
    elif not options.out:
        for query, own in zip(queries, found, strict=True):
            for line in [*query.values(), *(f"{hit.score:>7}  {hit.name}" for hit in own)]:
                print(printable(line).replace("\n", "\\n"))
    if options.picture:
        hits = [(Record.named(hit.name, [], ""), hit.score) for hit in found[0][:_MOST_DRAWN]]
        title = f"like {options.like.name}" if options.like else texts[0]
        draw_contact_sheet(options.picture, title, hits, options.images)


def classify(program: str, arguments: list[str]) -> None:
    """Give each image one of your labels, and write `image`, `label` and `probability`."""
    parser = _parser(program, classify.__doc__)
    parser.add_argument("--labels", nargs="+", required=True, metavar="LABEL", help="two or more")
    parser.add_argument("--template", default="a photo of {}", metavar="TEXT", help="a label replaces the {}")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=" or ".join(TABLE_SUFFIXES))
    options = parser.parse_args(arguments)
    _require_one(parser, options, "--index", "--shards", "--images")
    if "{}" not in options.template:
        parser.error("--template needs a {} for the label")
    labels = _checked_labels(options.labels)
    prepare_destination(options.out, TABLE_SUFFIXES, _inputs(options))

    from pretrain.inference.images import images_for
    from pretrain.inference.index import Index
    from pretrain.inference.loop import running
    from pretrain.inference.search import ImageVectors

    stored = Index.open_finished(options.index) if options.index else None
    model = _load(options, stored)
    model.require_vectors()
    source, counts = stored or images_for(model, options, any_name=False), dict.fromkeys(labels, 0)
    with running(model, options.precision) as ranks:
        vectors = ImageVectors(model, source, ranks, options.batch_size)

        def rows() -> Iterator[tuple[str, str, float]]:
            for name, label, probability in vectors.classify(labels, options.template):
                counts[label] += 1
                yield name, label, float(f"{probability:.4g}")

        if not ranks.is_main:
            deque(rows(), maxlen=0)  # it still embeds its share of the images
            return
        write_table(options.out, ["image", "label", "probability"], rows())
        summary = {"images": sum(counts.values()), "unreadable_images": vectors.unreadable, "labels": counts}
        print_result(summary, options.json)


def _checked_labels(given: Sequence[str]) -> list[str]:
    labels, seen = [" ".join(label.split()) for label in given], set()
    if len(labels) < 2:
        hint = "; separate them with spaces, not commas" if "," in labels[0] else ""
        raise InputError(f"{labels[0]!r} is the only label, and a choice needs at least two{hint}")
    for place, label in enumerate(labels, 1):
        if not label:
            raise InputError(f"label {place} is empty")
        if label.casefold() in seen:
            raise InputError(f"the label {label!r} is given twice")
        seen.add(label.casefold())
    return labels
