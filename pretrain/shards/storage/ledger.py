"""The cache's bookkeeping, which all the processes of a node share: what is stored, wanted or on its way.

It only decides what to fetch and what to evict. No byte is trusted because the ledger lists it.
"""

import ctypes
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pretrain.common.environment import is_running, start_time

LEDGER_FILE = "ledger.sqlite"
INDEX_SUFFIX, TAR_SUFFIX = ".npz", ".tar"

_BUSY_SECONDS = 10
_ABANDONED_SECONDS = 300  # a download this old belongs to a frozen process
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_SCHEMA = (
    # A piece is wanted, then claimed by its fetcher, then stored. Claimed and stored pieces count as usage.
    """CREATE TABLE pieces (id INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT, start INT, stop INT, used REAL,
        stored INT DEFAULT 0, fetcher TEXT)""",
    "CREATE INDEX by_place ON pieces (file, start)",
    "CREATE INDEX by_age ON pieces (stored, used)",
    "CREATE TABLE pins (reader TEXT, piece INT, PRIMARY KEY (reader, piece))",
    "CREATE INDEX by_piece ON pins (piece)",
    "CREATE TABLE usage AS SELECT 0 AS bytes",
)
_PINNED = "id IN (SELECT piece FROM pins)"
_WANTED_BY = "FROM pins JOIN pieces ON id = piece WHERE reader = ? AND +stored = 0 AND fetcher IS NULL"
_ADD_PIECE = "INSERT INTO pieces (file, start, stop, used, stored) VALUES (?, ?, ?, ?, ?)"
_OVERLAPS = "file = ? AND stop > ? AND start < ?"

# A child that is forked during a transaction would believe for ever that it holds SQLite's locks.
_no_fork = threading.Lock()
os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)


class Span(NamedTuple):
    """Bytes `start` to `stop` of a file of the cache."""

    file: str
    start: int
    stop: int


class Ledger:
    """One transaction on the ledger in `folder`. A piece that a live reader has pinned is never evicted."""

    def __init__(self, folder: Path, connection: sqlite3.Connection, reader: int) -> None:
        self._folder, self._connection = folder, connection
        self._reader = f"{os.getpid()} {start_time()} {reader}"
        if not self._value("SELECT 1 FROM sqlite_master"):
            for statement in _SCHEMA:
                self._sql(statement)
            for suffix in (INDEX_SUFFIX, TAR_SUFFIX):  # what an earlier ledger listed would escape the limit
                for path in folder.glob(f"*{suffix}"):
                    path.unlink(missing_ok=True)

    @property
    def usage(self) -> int:
        return self._value("SELECT bytes FROM usage")

    @property
    def reader_count(self) -> int:
        return self._value("SELECT count(DISTINCT reader) FROM pins")

    @property
    def wanted_count(self) -> int:
        """How many pieces this reader could claim."""
        return self._value(f"SELECT count(*) {_WANTED_BY}", self._reader)

    def has_pins(self) -> bool:
        return bool(self._value("SELECT 1 FROM pins WHERE reader = ? LIMIT 1", self._reader))

    def unpin(self) -> None:
        self._sql("DELETE FROM pins WHERE reader = ?", self._reader)

    def forget_dead_readers(self) -> None:
        """Drop their pins, what they were fetching, and what only they wanted."""
        for (reader,) in self._sql("SELECT DISTINCT reader FROM pins"):
            if not _is_alive(reader):
                self._sql("DELETE FROM pins WHERE reader = ?", reader)
        claimed = "SELECT id, fetcher, used FROM pieces WHERE stored = 0 AND fetcher IS NOT NULL"
        for piece, fetcher, since in self._sql(claimed):
            if not _is_alive(fetcher) or time.time() - since > _ABANDONED_SECONDS:
                self._release(piece)
        self._sql(f"DELETE FROM pieces WHERE stored = 0 AND fetcher IS NULL AND NOT {_PINNED}")

    def reserve(self, spans: Iterable[Span], limit: int, piece_bytes: int) -> bool:
        """Pin `spans`, and list as wanted what is missing of them. False if they do not all fit `limit`."""
        room = None
        for span in spans:
            for start, stop in self.pin(span):
                if room is None:
                    room = limit - self._value(f"SELECT total(stop - start) FROM pieces WHERE {_PINNED}")
                if (room := room - (stop - start)) < 0:
                    return False
                for first in range(start, stop, piece_bytes):
                    self._sql(_ADD_PIECE, span.file, first, min(first + piece_bytes, stop), time.time(), 0)
                    self._sql("INSERT INTO pins VALUES (?, last_insert_rowid())", self._reader)
        return True

    def pin(self, span: Span) -> list[tuple[int, int]]:
        """Pin the pieces that overlap `span`, and return the gaps between them."""
        self._sql(
            f"INSERT OR IGNORE INTO pins SELECT ?, id FROM pieces WHERE {_OVERLAPS}", self._reader, *span
        )
        self._sql(f"UPDATE pieces SET used = ? WHERE +stored AND {_OVERLAPS}", time.time(), *span)
        pieces = self._sql(f"SELECT start, stop FROM pieces WHERE {_OVERLAPS} ORDER BY start", *span)
        edges = [span.start, *(edge for piece in pieces for edge in piece), span.stop]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]

    def claim(self, limit: int) -> tuple[int, Span] | None:
        """Take the next wanted piece that this reader has pinned, and make room for it."""
        while piece := self._value(f"SELECT id {_WANTED_BY} ORDER BY piece LIMIT 1", self._reader):
            span = Span(*self._sql("SELECT file, start, stop FROM pieces WHERE id = ?", piece)[0])
            if self._allocate(span, limit):
                self._sql(
                    "UPDATE pieces SET fetcher = ?, used = ? WHERE id = ?", self._reader, time.time(), piece
                )
                return piece, span
            self._drop(piece)
        return None

    def finish(self, piece: int) -> None:
        self._sql(
            "UPDATE pieces SET stored = 1, fetcher = NULL WHERE id = ? AND fetcher = ?", piece, self._reader
        )

    def give_up(self, piece: int) -> None:
        """Drop a piece that this reader failed to fetch, and all that it still wanted."""
        failed = f"SELECT id FROM pieces WHERE id = ? AND fetcher = ? UNION SELECT id {_WANTED_BY}"
        for (each,) in self._sql(failed, piece, self._reader, self._reader):
            self._drop(each)

    def add_stored(self, span: Span, limit: int) -> bool:
        """List a whole file that is about to be written, in place of any earlier copy, if there is room."""
        for (piece,) in self._sql("SELECT id FROM pieces WHERE file = ?", span.file):
            self._drop(piece)
        if fits := self._allocate(span, limit):
            self._sql(_ADD_PIECE, *span, time.time(), 1)
        return fits

    def pieces_of(self, span: Span) -> dict[int, bool]:
        """Whether each piece of `span` is stored. Empty unless the pieces cover all of it."""
        pieces = self._sql(f"SELECT id, stored, start, stop FROM pieces WHERE {_OVERLAPS}", *span)
        covered = sum(min(stop, span.stop) - max(start, span.start) for *_, start, stop in pieces)
        is_covered = covered == span.stop - span.start
        return {piece: bool(stored) for piece, stored, *_ in pieces} if is_covered else {}

    def want_again(self, piece: int) -> bool:
        """Have a piece fetched anew. False if it is not stored."""
        if is_stored := bool(self._value("SELECT stored FROM pieces WHERE id = ?", piece)):
            self._release(piece)
            self._sql("INSERT OR IGNORE INTO pins VALUES (?, ?)", self._reader, piece)
        return is_stored

    def _drop(self, piece: int) -> None:
        self._release(piece)
        self._sql("DELETE FROM pieces WHERE id = ?", piece)

    def _allocate(self, span: Span, limit: int) -> bool:
        """Count `span` as used, evicting the oldest pieces to make room. False if too few can go."""
        oldest = f"SELECT id FROM pieces WHERE stored = 1 AND NOT {_PINNED} ORDER BY used LIMIT 1"
        while self.usage + span.stop - span.start > limit:
            if not (piece := self._value(oldest)):
                return False
            self._drop(piece)
        self._sql("UPDATE usage SET bytes = bytes + ?", span.stop - span.start)
        return True

    def _release(self, piece: int) -> None:
        """Free the disk space of a piece, which leaves it wanted."""
        held = "SELECT file, start, stop FROM pieces WHERE id = ? AND (stored OR fetcher IS NOT NULL)"
        for file, start, stop in self._sql(held, piece):
            _erase(self._folder / file, start, stop)
            self._sql("UPDATE usage SET bytes = bytes - ?", stop - start)
            self._sql("UPDATE pieces SET stored = 0, fetcher = NULL WHERE id = ?", piece)

    def _sql(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def _value(self, query: str, *values: object) -> int:
        """The first value that a query finds, or 0."""
        return rows[0][0] if (rows := self._sql(query, *values)) else 0


@contextmanager
def open_ledger(folder: Path, reader: int) -> Iterator[Ledger]:
    """Begin a transaction for one of this process's readers. A ledger that is damaged is deleted."""
    path = folder / LEDGER_FILE
    try:
        with _no_fork, closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            connection.execute("BEGIN IMMEDIATE")
            yield Ledger(folder, connection, reader)
            connection.commit()
    except sqlite3.DatabaseError as error:
        if not isinstance(error, sqlite3.OperationalError) or error.sqlite_errorname == "SQLITE_ERROR":
            path.unlink(missing_ok=True)
        raise OSError(str(error)) from None


def _is_alive(reader: str) -> bool:
    pid, started, _ = reader.split()
    return bool(is_running(int(pid), float(started)))


def _erase(path: Path, start: int, stop: int) -> None:
    """Give the space back at once, though other processes have the file open."""
    with suppress(FileNotFoundError):
        if path.suffix == INDEX_SUFFIX:  # it may be mapped, and must then keep its content
            path.unlink()
            return
        with path.open("r+b") as file:
            extent = ctypes.c_int64(start), ctypes.c_int64(stop - start)
            if ctypes.CDLL(None, use_errno=True).fallocate(file.fileno(), _PUNCH_HOLE, *extent):
                raise OSError(ctypes.get_errno(), "its file system cannot free a part of a file")
