"""A bounded cache of shards on a node's disk, shared by its ranks, its loader workers and its jobs.

Each tar has a sparse copy, in which pieces lie at their own offsets. A reader takes a sample from there if
it passes its checksum. So a hole, half a download and a damaged copy are all just misses.
"""

import fcntl
import logging
import mmap
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil  # type: ignore[import-untyped]
from zlib_ng import zlib_ng

from pretrain.common.environment import Launch
from pretrain.common.errors import CommandError
from pretrain.shards.storage.ledger import INDEX_SUFFIX, TAR_SUFFIX, Ledger, Span, open_ledger
from pretrain.shards.storage.location import Location
from pretrain.shards.storage.reading import Extent, ExtentReader, Traffic, count_traffic

log = logging.getLogger(__name__)

REQUEST_BYTES = 32 * 2**20
WAIT_SECONDS = 10.0
"""How long a batch waits for downloads, before it reads its samples from the source one by one."""

_FORMAT_VERSION = 1
_USUAL_SHARE_OF_SPACE, _MOST_SHARE_OF_SPACE = 0.5, 0.95
_MOST_BYTES_IN_MEMORY = 2**32  # a tmpfs counts against the job's memory
_DOWNLOADS_PER_NODE, _DOWNLOADS_PER_PROCESS = 64, 8
_POLL_SECONDS = 0.02
_PAUSE_SECONDS = 60  # after a failure, or each miss would fetch a large piece in vain


class Tar(NamedTuple):
    """A shard's tar, and the name that its copy has in the cache."""

    source: Location
    size: int
    name: str


class Sample(NamedTuple):
    """Where an image's regions or a caption lie, and their checksum."""

    tar: Tar
    offset: int
    length: int
    crc32: int

    @property
    def extent(self) -> tuple[Tar, int, int]:
        return self.tar, self.offset, self.offset + self.length


class Footprint(NamedTuple):
    """What one node needs of the shards."""

    share_bytes: float
    """All that it ever reads. With a cache of this size it fetches nothing twice."""
    window_bytes: float
    """The windows that it reads and fetches at one time, which is the least that its cache should hold."""
    bytes_per_sample: float
    """What it fetches for each sample of the whole stream, while its cache does not have its share."""
    requests_per_sample: float


Reader = Callable[[Sequence[Sample]], list[bytes | None]]
"""Gives None for a sample that is damaged."""


class ShardCache:
    """One reader's access to the cache under `parent`, by default the temporary folder.

    No failure of the cache is raised. It is logged once, and the reader goes to the source.
    """

    def __init__(self, parent: Path | None = None, limit_bytes: int | None = None) -> None:
        self._parent, self._limit_bytes = parent, limit_bytes
        parent = parent or Path(tempfile.gettempdir())
        self.folder = parent / f"scenevil-cache-v{_FORMAT_VERSION}-{os.getuid()}"
        self.fetches_on_miss = True
        """For a reader without a plan: fetch the surroundings of each miss, for as long as there is room."""
        self._warned = mmap.mmap(-1, 1)  # shared with forked workers
        self._reset()

    def _reset(self) -> None:
        self._pid, self._copies = os.getpid(), ExtentReader()
        self._tars: dict[str, Tar] = {}
        self._plan: list[Span] = []
        self._plan_fits = self._pinned = False
        self._paused_until = 0.0
        self._downloaders: set[threading.Thread] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardCache, (self._parent, self._limit_bytes), {"fetches_on_miss": self.fetches_on_miss}

    def serves(self, source: Location) -> bool:
        """Whether to cache `source`: a URL always, and a folder only if the user chose a cache folder."""
        return self._parent is not None or not isinstance(source, Path)

    def limit(self, usage: int = 0) -> int:
        """The most bytes that the cache may hold. `usage` is what it holds now."""
        disk = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        space = shutil.disk_usage(disk).free + usage
        if self._limit_bytes is not None:
            return min(self._limit_bytes, int(_MOST_SHARE_OF_SPACE * space))
        usual = int(_USUAL_SHARE_OF_SPACE * space)
        return min(usual, _MOST_BYTES_IN_MEMORY) if _is_in_memory(disk.stat().st_dev) else usual

    def plan(self, extents: Sequence[tuple[Tar, int, int]]) -> None:
        """Fetch these (tar, start, stop) in order, and keep them until the next plan."""
        self._reset_if_forked()
        spans = list(dict.fromkeys(self._span(*extent) for extent in extents))
        if set(spans) != set(self._plan) or not self._plan_fits:
            self._plan = spans
            self._follow_plan()

    def read(self, samples: Sequence[Sample], read_source: Reader) -> list[bytes | None]:
        """Read each sample from its copy, or else through `read_source`."""
        contents: list[bytes | None] = [None] * len(samples)
        if is_private(self.folder):
            contents = list(map(self._read_copy, samples))
        if missed := [place for place, content in enumerate(contents) if content is None]:
            self._reset_if_forked()
            stored: dict[int, list[int]] = {}
            with self._tolerated():
                stored = self._await({place: samples[place] for place in missed})
            if stored:  # the files that are open may have been deleted
                self._copies = ExtentReader()
            for place in stored:
                contents[place] = self._read_copy(samples[place])
            missed = [place for place in missed if contents[place] is None]
            for place, content in zip(missed, read_source([samples[place] for place in missed]), strict=True):
                contents[place] = content
            # Where the source is damaged too, a new copy would be no better.
            self._repair([piece for place in missed if contents[place] for piece in stored.get(place, ())])
        hit_bytes = sum(each.length for each in samples) - sum(samples[place].length for place in missed)
        count_traffic(Traffic(hits=len(samples) - len(missed), misses=len(missed), hit_bytes=hit_bytes))
        return contents

    @contextmanager
    def fetching(self, names: Sequence[str]) -> Iterator[None]:
        """Keep the node's other processes from fetching these indexes too. Waits a while if one is."""
        with ExitStack() as stack:
            with self._tolerated():
                make_private_folder(self.folder)
                locks = stack.enter_context((self.folder / "indexes.lock").open("ab"))
                deadline = time.monotonic() + WAIT_SECONDS
                for name in sorted(names):  # one order for all, so that none waits for another in a circle
                    while not _try_lock(locks.fileno(), int(name[:12], 16)) and time.monotonic() < deadline:
                        time.sleep(_POLL_SECONDS)
            yield

    def store_index(self, name: str, content: bytes) -> None:
        with self._tolerated(), self._ledger() as ledger:
            if ledger.add_stored(Span(name, 0, len(content)), self.limit(ledger.usage)):
                # Never in place, as an earlier copy may be mapped. The ledger admits one writer at a time.
                temporary = self.folder / "index.part"
                temporary.write_bytes(content)
                temporary.replace(self.folder / name)

    def _reset_if_forked(self) -> None:
        """Start afresh in a worker, which has neither its parent's threads nor its pins."""
        if self._pid != os.getpid():
            self._reset()

    def _span(self, tar: Tar, start: int, stop: int, unit: int = mmap.PAGESIZE) -> Span:
        """Round a range out to whole pages, since only those can be freed again."""
        self._tars[tar.name] = tar
        return Span(tar.name, start - start % unit, min(stop + -stop % unit, tar.size))

    def _read_copy(self, sample: Sample) -> bytes | None:
        try:
            content = self._copies.read_file(f"{self.folder}/{sample.tar.name}", sample.offset, sample.length)
        except OSError:
            return None
        return content if zlib_ng.crc32(content) == sample.crc32 else None

    def _follow_plan(self) -> None:
        with self._tolerated(), self._ledger() as ledger:
            self._notice_deletion(ledger)
            ledger.unpin()
            for name in {span.file for span in self._plan}:
                ledger.pin(Span(name.removesuffix(TAR_SUFFIX) + INDEX_SUFFIX, 0, 1))
            for span in self._plan:
                ledger.pin(span)
            ledger.forget_dead_readers()
            self._plan_fits = self._reserve(ledger, self._plan)

    def _reserve(self, ledger: Ledger, spans: list[Span]) -> bool:
        """Start fetching what is missing of `spans`. False if that is not all of it."""
        if time.monotonic() < self._paused_until:
            self._pinned = ledger.has_pins()
            return False
        if not (fits := ledger.reserve(spans, limit := self.limit(ledger.usage), REQUEST_BYTES)):
            self._warn(f"is full at {limit / 1e9:.3g} GB (see data.cache_gb and --dry-run)")
        self._start_downloads(ledger)
        return fits

    def _await(self, missed: dict[int, Sample]) -> dict[int, list[int]]:
        """Wait for the planned downloads that hold `missed`. Returns the pieces of those that are stored."""
        spans = {place: self._span(*sample.extent) for place, sample in missed.items()}
        with self._ledger() as ledger:
            was_deleted = self._notice_deletion(ledger)
            if self.fetches_on_miss and time.monotonic() >= self._paused_until:
                ledger.forget_dead_readers()
                around = [self._span(*sample.extent, REQUEST_BYTES) for sample in missed.values()]
                if not self._reserve(ledger, around):
                    self._paused_until = time.monotonic() + _PAUSE_SECONDS
        if was_deleted and self._plan:
            self._follow_plan()
        deadline, stored = time.monotonic() + (WAIT_SECONDS if self._plan else 0), dict[int, list[int]]()
        while True:
            with self._ledger() as ledger:
                pieces = {place: ledger.pieces_of(span) for place, span in spans.items()}
                stored |= {place: list(own) for place, own in pieces.items() if own and all(own.values())}
                spans = {place: spans[place] for place, own in pieces.items() if not all(own.values())}
                if not spans or time.monotonic() >= deadline:
                    return stored
                if not self._downloaders:  # so they are with other processes, which may have died
                    ledger.forget_dead_readers()
                    self._start_downloads(ledger)
            time.sleep(_POLL_SECONDS)

    def _notice_deletion(self, ledger: Ledger) -> bool:
        if was_deleted := self._pinned and not ledger.has_pins():
            self._pinned = False
            self._warn("was deleted, and is filled again")
        return was_deleted

    def _repair(self, pieces: list[int]) -> None:
        if pieces:
            with self._tolerated(), self._ledger() as ledger:
                if sum(map(ledger.want_again, set(pieces))):
                    self._warn("held a copy that fails its checksum, which is fetched again")
                    self._start_downloads(ledger)

    def _start_downloads(self, ledger: Ledger) -> None:
        self._pinned = ledger.has_pins()
        if wanted := ledger.wanted_count:
            allowed = min(max(1, _DOWNLOADS_PER_NODE // ledger.reader_count), _DOWNLOADS_PER_PROCESS)
            for _ in range(min(wanted, allowed - len(self._downloaders))):
                self._downloaders.add(thread := threading.Thread(target=self._download_all, daemon=True))
                thread.start()

    def _download_all(self) -> None:
        with self._tolerated():
            while True:
                with self._ledger() as ledger:
                    if not (claimed := ledger.claim(self.limit(ledger.usage))):
                        # Within the transaction, or a new plan could count on this thread.
                        self._downloaders.discard(threading.current_thread())
                        return
                self._download(*claimed)
        self._downloaders.discard(threading.current_thread())

    def _download(self, piece: int, span: Span) -> None:
        extent = Extent(self._tars[span.file].source, span.start, span.stop - span.start)
        try:
            (content,) = ExtentReader().read([extent])
            with os.fdopen(os.open(self.folder / span.file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as copy:
                copy.seek(span.start)
                copy.write(content)
        except (OSError, CommandError):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            with self._ledger() as ledger:
                ledger.give_up(piece)
            raise
        with self._ledger() as ledger:
            ledger.finish(piece)

    @contextmanager
    def _ledger(self) -> Iterator[Ledger]:
        make_private_folder(self.folder)
        with open_ledger(self.folder, id(self)) as ledger:
            yield ledger

    @contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CommandError) as error:
            self._plan_fits = False
            self._warn(f"cannot be filled: {getattr(error, 'strerror', None) or error}")

    def _warn(self, problem: str) -> None:
        """Log a problem once for each node, at the level at which any rank is heard."""
        if not self._warned[0] and not Launch.from_environment().local_rank:
            self._warned[0] = 1
            log.error("the cache %s %s; this only costs speed", self.folder, problem)


def is_private(folder: Path) -> bool:
    """Whether it is this user's alone: in the temporary folder, anyone may have prepared it."""
    with suppress(OSError):
        status = folder.lstat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o077
    return False


def make_private_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not is_private(folder):
        raise OSError("it is not private to this user")


def _try_lock(descriptor: int, byte: int) -> bool:
    with suppress(BlockingIOError, PermissionError):
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        return True
    return False


@lru_cache
def _is_in_memory(device: int) -> bool:
    mounts = [Path(each.mountpoint) for each in psutil.disk_partitions(all=True) if each.fstype == "tmpfs"]
    return any(os.access(mount, os.X_OK) and mount.stat().st_dev == device for mount in mounts)
