"""The command line of vil-pretrain and vil-finetune: parsing, printing, logging and exit statuses."""

import argparse
import io
import logging
import os
import pkgutil
import re
import sqlite3
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import distributions
from itertools import zip_longest
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
from tqdm import tqdm

from pretrain.common.environment import Launch, let_idle_threads_sleep
from pretrain.common.errors import CommandError, InputError, did_you_mean, refuse_url
from pretrain.common.files import to_json
from sgparse.safe_text import printable

log = logging.getLogger(__name__)

INTERRUPTED = 130

Main = Callable[[str, list[str]], None]
"""A command. It is given its name for messages, such as "vil-pretrain shard", and its arguments."""


class _Help(jsonargparse.DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        """A flag's help with its default, and without the usual note on Python types."""
        text, default = action.help or "", action.default
        if default in (None, argparse.SUPPRESS, []) or action.nargs == 0 or "default" in text:
            return text
        return f"{text} (default: {as_flag_value(default).replace('%', '%%')})".lstrip()

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wrap a description, unless it holds a table."""
        return text if "\n  " in text else super()._fill_text(text, width, indent)


def as_flag_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(as_flag_value, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def flag_groups(arguments: Sequence[str]) -> list[list[str]]:
    """Split arguments into what precedes the first flag, and then each flag with its values."""
    groups: list[list[str]] = [[]]
    for argument in arguments:
        if argument.startswith("--") and groups[-1][:1] != ["--"]:
            groups.append([])
        groups[-1].append(argument)
    return groups


def split_flag(group: list[str]) -> tuple[str, list[str]]:
    flag, *attached = group[0].split("=", 1)
    return flag, [*attached, *group[1:]]


def warn_if_replaced(flag: str, earlier: list[str], later: list[str]) -> None:
    """Warn of a repeated flag. Its last value wins, so that a script's flags can be overridden."""
    if earlier != later:
        ignored, kept = (_without_urls(" ".join(values)) for values in (earlier, later))
        log.warning("%s takes one value but is given again: using %s, and ignoring %s", flag, kept, ignored)


def _without_urls(text: str) -> str:
    return re.sub(r"://\S+", "://...", text)  # a URL may hold a password


class UsageError(InputError):
    """The arguments do not fit the command."""


class Parser(jsonargparse.ArgumentParser):
    """An argument parser that reports bad usage like any other bad input, and takes no abbreviations."""

    def __init__(self, prog: str, description: str | None = None, usage: str | None = None) -> None:
        super().__init__(
            prog=prog, description=description, usage=usage, allow_abbrev=False, formatter_class=_Help
        )

    def parse_args(self, arguments: Sequence[str] | None = None) -> Any:  # type: ignore[override]
        """Parse the flags. A repeated list flag adds to its values, where argparse would replace them."""
        positionals, *groups = flag_groups(sys.argv[1:] if arguments is None else arguments)
        merged, earlier = [positionals], dict[str, list[str]]()
        for group in groups:
            flag, values = split_flag(group)
            action, before = self._option_string_actions.get(flag), earlier.get(flag)
            if action and before and action.nargs in ("*", "+"):
                before[:] = [flag, *split_flag(before)[1], *values]
                continue
            if action and before and not isinstance(action, argparse._AppendAction):
                count = action.nargs if isinstance(action.nargs, int) else 1
                warn_if_replaced(flag, split_flag(before)[1][:count], values[:count])
            merged.append(group)
            earlier[flag] = group
        options = super().parse_args([argument for group in merged for argument in group])
        words = [*positionals, *(word for group in groups for word in split_flag(group)[1])]
        urls = {Path(word): word for word in words if "://" in word}
        for name, value in vars(options).items():
            for path in value if isinstance(value, list) else [value]:
                if isinstance(path, Path) and path in urls:
                    refuse_url(
                        f"--{name}" if f"--{name}" in self._option_string_actions else name, urls[path]
                    )
        return options

    def run(self, function: str, arguments: Sequence[str]) -> None:
        """Call `module:function` with the parsed flags. Only then is it imported, so --help stays quick."""
        options = self.parse_args(arguments)
        pkgutil.resolve_name(function)(options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[^\s=]+)", message, re.IGNORECASE):
            raise UsageError(
                f"unknown key {unknown[1]}{did_you_mean(unknown[1], self._option_string_actions)}"
            )
        raise UsageError(f"{_without_urls(' '.join(message.split()))} (see {self.prog} --help)")


def positive_int(text: str | int) -> int:
    if not str(text).isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """Print a command's metrics. An accuracy stands on one line with its interval and its chance level."""
    if as_json:
        print(to_json(result))
        return
    for key, value in _with_intervals(result).items():
        lines = [value]
        if isinstance(value, Mapping):
            parts = [f"{name} {part}" for name, part in _with_intervals(value).items()]
            lines = parts if len(parts) < len(value) else [", ".join(parts) or "none"]
        for label, line in zip_longest([key.replace("_", " ")], lines, fillvalue=""):
            # A line feed in users' text would pass for another result.
            print(printable(f"{label:<23} {line}").replace("\n", "\\n"))


def _with_intervals(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Format metrics for people, with the three keys of each `accuracy` made one."""
    shown: dict[str, Any] = {name: "unknown" if value is None else value for name, value in metrics.items()}
    for name in [name for name in metrics if {f"{name}_interval", f"{name}_chance"} <= metrics.keys()]:
        bounds, chance = shown.pop(f"{name}_interval"), shown.pop(f"{name}_chance")
        if metrics[name] is None or metrics[name] == chance == bounds[1] == 1:  # any guess would be right
            shown[name] = "no score"
        else:
            value, low, high, chance = (
                round(number, 4) or number for number in (metrics[name], *bounds, chance)
            )
            shown[name] = f"{value}  (95% interval {low} to {high}; chance {chance})"
    return shown


def _loggable(message: str) -> str:
    """Strip a message of control characters, and of the login and the query of any URL in it."""
    return printable(re.sub(r"(?<=://)(?:[^\s/]*@)?([^\s?]*)(?:\?\S*[^\s,:;])?", r"\1", message))


class _AboveProgressBars(logging.Handler):
    """Writes log lines so that they do not tear a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a run outlives whoever was reading its log
            tqdm.write(prefix + _loggable(record.getMessage()), file=sys.stderr)


def _start_logging() -> None:
    for package in ("pretrain", "finetune"):
        logger = logging.getLogger(package)
        logger.handlers = [_AboveProgressBars()]
        logger.propagate = False
        logger.setLevel(logging.ERROR if Launch.from_environment().rank else logging.INFO)


def report(program: str, failure: object) -> None:
    """Print an error line to standard error, in one write so that ranks do not interleave."""
    with suppress(OSError):
        sys.stderr.write(f"{program}: {_loggable(' '.join(str(failure).splitlines()))}\n")
        sys.stderr.flush()


def _version() -> str:
    return next((found.version for found in distributions(name="scenevil")), "(not installed)")


def dispatch(
    program: str,
    commands: Mapping[str, str],
    find: Callable[[str, list[str]], Main],
    arguments: Sequence[str] | None,
    epilog: str = "",
) -> int:
    """Run one of `commands`, and return the exit status. `find` imports only that one, as torch is slow."""
    _start_logging()
    let_idle_threads_sleep()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # loader workers are the parallelism
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    table = "".join(f"\n  {name:<16}{summary}" for name, summary in commands.items())
    parser = Parser(program, f"commands:{table}", "%(prog)s COMMAND [ARGUMENT ...]")
    parser.add_argument("command", choices=list(commands), help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"{program} {_version()}")
    parser.epilog = f"Each command has its own --help. {epilog}"
    # `deepspeed` puts this flag before all others, and also sets LOCAL_RANK.
    given = sys.argv[1:] if arguments is None else arguments
    arguments = [argument for argument in given if not argument.startswith("--local_rank=")]
    try:
        command = parser.parse_args(arguments[:1]).command
        find(command, arguments[1:])(f"{program} {command}", arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # quietly, and without a second failure when Python flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CommandError, OSError) as error:
        report(program, error)
        return getattr(error, "exit_status", 1)
    except sqlite3.OperationalError as error:  # our only databases are temporary
        report(program, f"a temporary list: {error}; set TMPDIR to a larger disk")
        return 1
    except KeyboardInterrupt:
        report(program, "interrupted")
        return INTERRUPTED
    return 0
