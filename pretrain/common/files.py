"""Reading files into checked types, and writing them so that a crash leaves no half."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
import yaml
from pydantic import TypeAdapter, ValidationError

from pretrain.common.errors import CommandError, InputError

T = TypeVar("T")

LOCK_FILE = ".lock"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to open or decode `path` as bad input."""
    try:
        yield
    except OSError as error:
        failure = CommandError if error.errno in _NO_ROOM else InputError
        raise failure(f"{path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in a failure to write it: a full disk's own error names no file."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"{path}: could not be written: {error.strerror or error}") from error


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")


def parse_json(path: Path, text: str, **hooks: Callable[[Any], Any]) -> Any:
    """Parse JSON of any shape. `read_json` checks for one."""
    try:
        return json.loads(text, **hooks)  # type: ignore[arg-type]
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno} column {error.colno}: {error.msg}") from error
    except (RecursionError, ValueError, ArithmeticError) as error:
        raise InputError(f"{path}: not readable as JSON: {error}") from error


@contextmanager
def validating(source: object) -> Iterator[None]:
    """Report pydantic's first complaint, with its place in `source`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        parts = [str(source), place.lstrip("."), first["msg"].removeprefix("Value error, ")]
        raise InputError(": ".join(filter(None, parts))) from error


def read_json(path: Path, shape: type[T]) -> T:
    text = read_text(path)
    with validating(path):
        return TypeAdapter(shape).validate_json(text)


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, which PyYAML would let replace the first."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """Keep 0100 and 4:00:00 as text, as in a flag. YAML 1.1 would read them in bases 8 and 60."""
        if re.fullmatch(r"[-+]?0[\d_]+|.*:.*", node.value):
            return node.value
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("int", "float"):
    _UniqueKeyLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _UniqueKeyLoader.construct_number)


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{path}: {line}{error.problem}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: not readable as YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds no `key: value` settings")
    return content


@dataclass
class _Versioned:
    format_version: int


def read_versioned_json(path: Path, shape: type[T], newest_version: int) -> T:
    """Read one of our own files. The version is checked first, as a later one may have any shape."""
    check_version(path, read_json(path, _Versioned).format_version, newest_version)
    return read_json(path, shape)


def check_version(source: object, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise InputError(
            f"{source}: format version {version} is newer than this release reads ({newest_version}); upgrade"
        )


def to_json(value: Any, indent: int | None = None) -> str:
    """Write strict JSON, in ASCII: a number that is not finite becomes null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(to_json(value, indent) + "\n", encoding="utf-8")


def sha256_of(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a flat folder, which becomes `path` once it is whole and on disk.

    A folder that exists is never replaced, as it may hold a user's files. Ours move into it, the largest
    first, so that a description such as config.json arrives after what it describes.
    """
    temporary = path.with_name(f".{path.name}.draft")
    remove(temporary)
    try:
        yield temporary
        parts = sorted(temporary.glob("*"), key=lambda part: -part.stat().st_size)
        for part in [*parts, temporary]:
            sync(part)
        if temporary.is_dir() and path.is_dir():
            for part in parts:
                shutil.move(part, path / part.name)  # the folder may be a mount
            sync(path)
        else:
            temporary.replace(path)
            sync(path.parent)
    except OSError as error:
        if error.errno not in _NO_ROOM:  # it may be about another file, which the caller was reading
            raise
        raise CommandError(f"{path}: could not be written: {error.strerror}") from error
    finally:
        remove(temporary)


def visible_entries(folder: Path) -> list[Path]:
    """List a folder, apart from hidden files such as locks. A missing one is empty."""
    if not folder.exists():
        return []
    with reading(folder):
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def make_folder(folder: Path) -> None:
    with reading(folder):
        folder.mkdir(parents=True, exist_ok=True)


def require_empty(folder: Path) -> None:
    """Refuse an output folder that holds anything."""
    if entries := visible_entries(folder):
        raise InputError(f"{folder}: is not empty (it holds {entries[0].name}); choose another --out")


@contextmanager
def locked(folder: Path, name: str = LOCK_FILE, refusal: str | None = None) -> Iterator[None]:
    """Create `folder` and hold the lock `name` in it, or refuse. The system frees it if this process dies."""
    make_folder(folder)
    lock = filelock.FileLock(folder / name)
    with reading(folder):
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(refusal or f"{folder}: another job is writing to this folder") from None
    try:
        yield
    finally:
        lock.release()
