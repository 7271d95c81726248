"""The lease that lets one job at a time write into a run's folder.

File locks will not do: cluster file systems may lack them, keep them to one node, or hold a dead node's
for ever. So the owner keeps touching a numbered file, and a successor takes the next number.
"""

import functools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pretrain.common.environment import is_running, start_time
from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import make_folder, read_versioned_json, writing

FORMAT_VERSION = 1
LEASE_SECONDS = 30.0
"""An owner on another machine is dead once it has not touched its file for this long."""

_RENEWAL_SECONDS = 1.0
_CLOCK_SKEW_SECONDS = 600.0
_PREFIX = ".owner-"


@dataclass(frozen=True)
class _Owner:
    format_version: int
    host: str
    process_space: str
    pid: int
    started: float
    token: str


@dataclass(frozen=True)
class Lease:
    """A job's right to write into a folder: its owner file, and the token in that."""

    path: Path
    token: str

    def is_visible(self) -> bool:
        """Whether this machine sees the token in the newest owner file."""
        # Listing the folder also makes NFS forget that the file was missing.
        owner = _read_owner(self.path) if _owner_files(self.path.parent)[-1:] == [self.path] else None
        return owner is not None and owner.token == self.token

    def check(self) -> None:
        """Raise if this job has lost the lease, as a frozen one may. Call it before each write."""
        if not self.is_visible():
            raise CommandError(f"{self.path.parent}: was removed, or another job has taken it over")


def refuse_if_owned(folder: Path) -> None:
    """Raise if a live job holds this folder. Writes nothing."""
    for path in _owner_files(folder)[-1:]:
        if _is_alive(path, owner := _read_owner(path)):
            who = f" (process {owner.pid} on {owner.host})" if owner else ""
            raise InputError(f"{folder}: another job is writing to this folder{who}")


@contextmanager
def owned(folder: Path) -> Iterator[Lease]:
    """Create `folder` and be its only writer."""
    make_folder(folder)
    earlier = _owner_files(folder)  # first: a job that comes meanwhile then takes the same number
    refuse_if_owned(folder)
    lease = Lease(folder / f"{_PREFIX}{_number(earlier[-1]) + 1 if earlier else 1}", secrets.token_hex(8))
    owner = _Owner(
        FORMAT_VERSION, socket.gethostname(), _process_space(), os.getpid(), start_time(), lease.token
    )
    with writing(folder):
        try:
            lease.path.touch(exist_ok=False)
        except FileExistsError:
            raise InputError(f"{folder}: another job is starting in this folder") from None

    released = threading.Event()
    threading.Thread(target=_renew, args=(lease.path, released), daemon=True).start()
    try:
        with writing(lease.path):
            lease.path.write_text(json.dumps(asdict(owner)), encoding="utf-8")
        lease.check()
        for path in earlier:
            path.unlink(missing_ok=True)
        yield lease
    finally:
        released.set()
        if _read_owner(lease.path) in (owner, None):
            lease.path.unlink(missing_ok=True)


def _renew(path: Path, released: threading.Event) -> None:
    while not released.wait(_RENEWAL_SECONDS):
        with suppress(OSError):
            os.utime(path)


def _number(path: Path) -> int:
    return int(path.name.removeprefix(_PREFIX))


def _owner_files(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob(f"{_PREFIX}*") if path.name.removeprefix(_PREFIX).isdecimal()]
    return sorted(paths, key=_number)


def _read_owner(path: Path) -> _Owner | None:
    try:
        return read_versioned_json(path, _Owner, FORMAT_VERSION)
    except InputError:
        return None


def _process_space() -> str:
    """Name the space in which a process id means one process: a boot of a machine, and a container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _is_alive(path: Path, owner: _Owner | None) -> bool:
    is_here = owner and owner.process_space == _process_space()
    if owner and is_here and (running := is_running(owner.pid, owner.started)) is not None:
        return running
    touched = _last_touched(path)
    return touched is not None and time.time() - touched < _CLOCK_SKEW_SECONDS and _is_renewed(path, touched)


@functools.cache
def _is_renewed(path: Path, touched: float) -> bool:
    deadline = time.monotonic() + LEASE_SECONDS
    while (latest := _last_touched(path)) == touched and time.monotonic() < deadline:
        time.sleep(_RENEWAL_SECONDS / 4)
    return latest not in (touched, None)


def _last_touched(path: Path) -> float | None:
    try:
        with path.open("rb") as file:  # opening makes NFS ask the server, where `stat` would use its cache
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
