"""The `sgparse` command."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

from sgparse import files
from sgparse.parser import PARSER_VERSION, parse_many


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse_arguments(argv)
    try:
        if args.captions:
            captions = [files.checked(text, f"caption {n}") for n, text in enumerate(args.captions, 1)]
            _write_graphs(captions, args.output)
        else:
            with files.open_input(args.input) as source:
                files.refuse_to_overwrite(source, args.output)
                _write_graphs(files.read_captions(source, args.input), args.output)
    except BrokenPipeError:
        pass  # the reader has all that it wants
    except files.BadInput as error:
        return _fail(str(error), status=2)
    except OSError as error:
        return _fail(str(error), status=1)
    except KeyboardInterrupt:
        return _fail("interrupted", status=1)
    return 0


def _write_graphs(captions: Iterable[str], destination: str) -> None:
    with files.open_output(destination) as output:
        for graph in parse_many(captions):
            output.write(json.dumps(graph.to_dict()) + "\n")


def _fail(message: str, status: int) -> int:
    print(f"sgparse: {message}", file=sys.stderr)
    return status


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sgparse",
        description="Parse English image captions into scene graphs: one line of JSON for each caption.",
    )
    parser.add_argument("captions", nargs="*", metavar="CAPTION", help="a caption, in quotes")
    parser.add_argument(
        "--input", metavar="FILE", help="UTF-8 text, a caption a line (default: standard input)"
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        default=files.STANDARD_STREAM,
        help="replaced only once every caption is parsed (default: standard output)",
    )
    parser.add_argument("--version", action="version", version=PARSER_VERSION)
    args = parser.parse_args(argv)
    if args.captions and args.input is not None:
        parser.error("give either captions or --input, not both")
    if not args.captions and args.input is None:
        if sys.stdin.isatty():
            parser.error("give a caption, --input FILE, or captions on standard input")
        args.input = files.STANDARD_STREAM
    return args
