"""The `sgparse` command."""

import argparse
import errno
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import tee
from pathlib import Path

import sgparse
from sgparse import captions, files
from sgparse.formats import FORMATS, with_id
from sgparse.safe_text import printable
from sgparse.workers import Workers, batches_of, one_thread

_DOT_SUFFIXES = (".dot", ".gv")
_FILE_SUFFIXES = (".txt", ".jsonl", ".csv", ".tsv")
_SECONDS_WITHOUT_BAR = 0.5


@one_thread()
def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(argv)
    try:
        if args.captions:
            for number, text in enumerate(args.captions, 1):
                captions.check(text, f"caption {number}")
            _write_graphs(((None, text) for text in args.captions), args)
        else:
            with files.open_input(args.input) as source:
                files.refuse_to_overwrite(source, args.output)
                label = "standard input" if args.input == files.STANDARD_STREAM else args.input
                rows = captions.read_captions(source, label, args.input_format, args.column, args.id_column)
                _write_graphs(rows, args, lambda: args.workers == 1 and files.is_paused(source))
    except BrokenPipeError:
        pass  # the reader has all that it wants
    except files.BadInput as error:
        return _fail(str(error), status=2)
    except OSError as error:
        # A full disk does not say which file it refused.
        is_output = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        name = "standard output" if args.output == files.STANDARD_STREAM else args.output
        return _fail(f"cannot write {name}: {error.strerror}" if is_output else str(error), status=1)
    except BrokenExecutor:
        return _fail("a worker was killed, perhaps for lack of memory; try fewer --workers", status=1)
    except KeyboardInterrupt:
        return _fail("interrupted", status=1)
    return 0


def _write_graphs(
    rows: Iterator[tuple[captions.Id, str]],
    args: argparse.Namespace,
    is_paused: Callable[[], bool] = lambda: False,
) -> None:
    rows, ahead = tee(rows)
    batches = batches_of((text for _, text in ahead), is_paused)
    with (
        files.open_output(args.output) as output,
        Workers(args.workers) as workers,
        _progress(args.input, is_wanted=not (args.quiet or output.isatty())) as advance,
    ):
        default = "tree" if output.isatty() else "dot" if args.output.endswith(_DOT_SUFFIXES) else "jsonl"
        chosen = args.format or default
        # A line of another format has no room for an id that its reader does not expect.
        has_ids = chosen == "jsonl" or args.id_column
        for entries in workers.map_batches(partial(_render, chosen, args.fast), batches):
            for entry, (identifier, _) in zip(entries, rows, strict=False):
                output.write((with_id(entry, chosen, identifier) if has_ids else entry) + "\n")
                advance()
            output.flush()


def _render(output_format: str, fast: bool, texts: list[str]) -> Iterable[str]:
    return map(FORMATS[output_format], sgparse.parse_many(texts, fast=fast))


@contextmanager
def _progress(name: str | None, is_wanted: bool) -> Iterator[Callable[[], object]]:
    """Yields what to call after each caption. An install with NumPy alone goes without the bar."""
    if not (name and is_wanted and sys.stderr.isatty() and find_spec("tqdm")):
        yield lambda: None
        return
    from tqdm import tqdm

    is_plain = name != files.STANDARD_STREAM and Path(name).is_file() and not files.is_gzip(name)
    total = files.count_lines(name) if is_plain else None
    with tqdm(total=total, unit=" captions", delay=_SECONDS_WITHOUT_BAR) as bar:
        yield bar.update
        bar.total = bar.n  # a table has fewer rows than lines


def _fail(message: str, status: int) -> int:
    print(f"sgparse: {printable(message)}", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sgparse",
        description="Parse English image captions into scene graphs.",
        epilog="To score generated captions against references: sgparse-evaluate --help",
        allow_abbrev=False,
    )
    parser.add_argument("captions", nargs="*", metavar="CAPTION", help="a caption, in quotes")
    parser.add_argument("--input", metavar="FILE", help="in UTF-8 (default: standard input)")
    parser.add_argument(
        "--input_format", choices=captions.INPUT_FORMATS, help="default: by the file's suffix, or else text"
    )
    parser.add_argument(
        "--column",
        metavar="NAME",
        help="the caption's key or column; in a table without a header, its number from 1"
        f" (default: {', '.join(captions.CAPTION_COLUMNS)})",
    )
    parser.add_argument(
        "--id_column",
        metavar="NAME",
        help="the key or column to carry into the output"
        f" (default: {', '.join(captions.ID_COLUMNS)}, and only into jsonl)",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        default=files.STANDARD_STREAM,
        help="replaced only once every caption is parsed (default: standard output)",
    )
    parser.add_argument(
        "--format", choices=list(FORMATS), help="default: tree on a terminal, dot for FILE.dot, or else jsonl"
    )
    parser.add_argument(
        "--fast",
        action="store_true",
        help="a smaller network, which makes more mistakes (default: the full one)",
    )
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="processes (default: 1)")
    parser.add_argument("--quiet", action="store_true", help="no progress bar (default: a bar on a terminal)")
    parser.add_argument("--version", action="version", version=sgparse.PARSER_VERSION)
    return parser


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if sys.stdin is None or sys.stdout is None:
        parser.error("standard input or output is closed; use /dev/null")
    if args.workers < 1:
        parser.error("--workers must be at least 1")
    if args.captions and (args.input, args.input_format, args.column, args.id_column) != (None,) * 4:
        parser.error("give either captions or --input and its flags, not both")
    if len(args.captions) == 1 and args.captions[0].lower().endswith(_FILE_SUFFIXES):
        print(
            f"sgparse: taking {args.captions[0]!r} for a caption; a file goes after --input", file=sys.stderr
        )
    if not args.captions and args.input is None:
        if sys.stdin.isatty():
            parser.error("give a caption, --input FILE, or captions on standard input")
        args.input = files.STANDARD_STREAM
    args.input_format = args.input_format or captions.format_of(args.input or "")
    for flag in ("column", "id_column"):
        if getattr(args, flag) and args.input_format == "text":
            parser.error(f"--{flag} needs a table or JSON Lines; say which with --input_format")
    return args
