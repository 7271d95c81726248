"""What vil-pretrain and vil-finetune share: subcommands, logging and exit statuses."""

import argparse
import importlib
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import jsonargparse
from tqdm import tqdm

from pretrain.errors import CommandError, InputError, did_you_mean

INTERRUPTED = 130


class _Help(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        """Without the usual note on Python types."""
        return argparse.HelpFormatter._get_help_string(self, action) or ""


class Parser(jsonargparse.ArgumentParser):
    """Reports bad usage like any other bad input, and takes no abbreviation for a flag."""

    def __init__(self, prog: str, description: str | None = None, usage: str | None = None) -> None:
        super().__init__(
            prog=prog, description=description, usage=usage, allow_abbrev=False, formatter_class=_Help
        )

    def parse_args(self, arguments: Sequence[str] | None = None) -> Any:  # type: ignore[override]
        """A list flag that is repeated adds to its values, where argparse would drop the earlier ones."""
        groups: list[list[str]] = [[]]
        for argument in sys.argv[1:] if arguments is None else arguments:
            if argument.startswith("--"):
                groups.append([])
            groups[-1].append(argument)
        merged, first_of = groups[:1], dict[str, list[str]]()
        for group in groups[1:]:
            flag, *attached = group[0].split("=", 1)
            action = self._option_string_actions.get(flag)
            if (
                action
                and action.nargs in ("*", "+")
                and (first := first_of.setdefault(flag, group)) is not group
            ):
                first[:] = [*first[0].split("=", 1), *first[1:], *attached, *group[1:]]
            else:
                merged.append(group)
        return super().parse_args([argument for group in merged for argument in group])

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[^\s=]+)", message, re.IGNORECASE):
            raise InputError(
                f"unknown key {unknown[1]}{did_you_mean(unknown[1], self._option_string_actions)}"
            )
        message = re.sub(r"://\S+", "://...", " ".join(message.split()))  # a URL may hold a password
        raise InputError(f"{message} (see {self.prog} --help)")


def positive_int(text: str | int) -> int:
    if not str(text).isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result))
        return
    for key, value in result.items():
        if isinstance(value, Mapping):
            value = ", ".join(f"{name} {part}" for name, part in value.items()) or "none"
        print(f"{key.replace('_', ' '):<24}{value}")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a run outlives whoever was reading its log
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def _start_logging() -> None:
    for package in ("pretrain", "finetune"):
        logger = logging.getLogger(package)
        logger.handlers = [_AboveProgressBars()]
        logger.propagate = False
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def report(program: str, failure: object) -> None:
    """In one write, so that the lines of several ranks do not run into each other."""
    with suppress(OSError):
        sys.stderr.write(f"{program}: {' '.join(str(failure).splitlines())}\n")
        sys.stderr.flush()


def dispatch(program: str, package: str, commands: Mapping[str, str], arguments: Sequence[str] | None) -> int:
    """Call `main` in the command's module of `package`. Only that one is imported, as torch is slow to."""
    _start_logging()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # loader workers are the parallelism
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    parser = Parser(program, "; ".join(f"{name}: {summary}" for name, summary in commands.items()))
    parser.add_argument("command", choices=list(commands), help="each has its own --help")
    # `deepspeed` puts this flag before all others, and also sets LOCAL_RANK.
    given = sys.argv[1:] if arguments is None else arguments
    arguments = [argument for argument in given if not argument.startswith("--local_rank=")]
    try:
        command = parser.parse_args(arguments[:1]).command
        module = importlib.import_module(f"{package}.{command.replace('-', '_')}")
        module.main(f"{program} {command}", arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # quietly, and without a second failure when Python flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CommandError, OSError) as error:
        report(program, error)
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        report(program, "interrupted")
        return INTERRUPTED
    return 0
