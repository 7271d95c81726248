"""The plan of a sharding job: its images, with their captions and where to read them, in shuffled order.

It lives in a temporary SQLite file, so memory does not grow with the corpus, and a kill leaves nothing.
"""

import hashlib
import json
import pickle
import posixpath
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from pretrain.common.errors import InputError
from pretrain.corpora.names import closest, is_coco_corpus, keys_to_search, path_key, same_image
from pretrain.corpora.records import Record, clean_name, is_absolute, twelve_digits_in
from pretrain.sharding.sources import Item, digest_of
from sgparse.safe_text import without_surrogates

_PROBED_IMAGES = 16
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -131072;
    CREATE TABLE records (number INTEGER PRIMARY KEY, id, file, coco_id, url, neighbour);
    CREATE TABLE captions (record, text);
    CREATE TABLE items (number INTEGER PRIMARY KEY, path TEXT, name, digits, url, digest, pickled);
    CREATE TABLE links (record, item);
    CREATE TABLE waiting (pickled);
    CREATE INDEX records_by_id ON records (id);
    CREATE INDEX records_by_url ON records (url) WHERE url != '';
    CREATE INDEX captions_by_record ON captions (record);
    CREATE INDEX items_by_digest ON items (digest, name) WHERE digest != 0;
    CREATE INDEX links_by_item ON links (item);
    CREATE INDEX links_by_record ON links (record);
"""
_ITEM_INDEXES = """
    CREATE INDEX IF NOT EXISTS items_by_path ON items (path);
    CREATE INDEX IF NOT EXISTS items_by_digits ON items (digits) WHERE digits IS NOT NULL;
    CREATE INDEX IF NOT EXISTS items_by_url ON items (url) WHERE url != '';
"""
_LINKED_RECORD = "number IN (SELECT record FROM links)"
_LINKED_ITEM = "number IN (SELECT item FROM links)"


class Entry(NamedTuple):
    """A planned image."""

    record: Record
    items: list[Item]
    """The first that can be read is used."""


class Plan:
    """The records of a corpus, the items of its source, and the links that say which item is whose image."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self._folders: set[str] = set()
        self.ambiguous: set[int] = set()
        """The records whose name several URLs share, so that nobody can tell whose download it is."""
        self.root: str | None = None
        """What the items' names start with, where they are whole paths on someone's machine."""

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return self._value("SELECT count(DISTINCT record) FROM links")

    def set_aside(self, entry: Record | Item) -> None:
        """Keep an entry until it is known whether its split is chosen."""
        self._insert("waiting", pickle.dumps(entry))

    def waiting(self) -> Iterator[Any]:
        return (pickle.loads(pickled) for (pickled,) in self._run("SELECT pickled FROM waiting"))

    def add_record(self, record: Record) -> int:
        """Add a record, and return its number. Records of one id and file become one."""
        file, url = without_surrogates(record.file), without_surrogates(record.url)
        number, known = next(self.records("id = ? ORDER BY file != ? LIMIT 1", record.id, file), (0, None))
        if known and url != known.url:
            self.ambiguous.add(number)
        elif known and not same_image(file, known.file):
            raise InputError(f"{record.place}: id {known.id} names both {known.file} and {file}")
        elif not known or file != known.file:  # if this is another spelling, the join shows it
            number = self._insert("records", None, record.id, file, record.coco_id, url, record.neighbour)
        for text in record.captions:
            self._insert("captions", number, text)
        return number

    def records(self, condition: str = "true", *values: Any) -> Iterator[tuple[int, Record]]:
        """Yield each record after its number, without its captions."""
        rows = self._run(f"SELECT * FROM records WHERE {condition}", *values)
        for number, identifier, file, coco_id, url, neighbour in rows:
            yield number, Record(identifier, file, [], coco_id, url, neighbour=neighbour)

    def rename(self, record: int, file: str) -> None:
        self._run("UPDATE records SET file = ? WHERE number = ?", file, record)

    def merge(self, record: int, owner: int) -> None:
        """Give a record's captions to another that names the same image."""
        self._run("UPDATE captions SET record = ? WHERE record = ?", owner, record)

    def has_id(self, identifier: str) -> bool:
        return any(self.records("id = ?", identifier))

    def has_captions(self) -> bool:
        return bool(self._value("SELECT EXISTS (SELECT 1 FROM captions JOIN links USING (record))"))

    def record_like(self, item: Item) -> Record | None:
        """The record of an earlier item with the same name and bytes, or with the same URL."""
        twin = "SELECT min(number) FROM items WHERE digest != 0 AND digest = ? AND name = ?"
        owner = item.digest and self.owner_of(self._value(twin, item.digest >> 1, item.name))
        found = owner or next(self.records("url = ? AND url != ''", item.url), None)
        return found[1] if found else None

    def owner_of(self, item: int) -> tuple[int, Record] | None:
        return next(self.records("number = (SELECT min(record) FROM links WHERE item = ?)", item), None)

    def add_item(self, item: Item) -> int:
        key = path_key(without_surrogates(item.name))
        self._folders.update(key.split("/")[1:-1][-1:])
        if is_absolute(item.name):
            path = clean_name(item.name)
            shared = posixpath.commonprefix([path, path if self.root is None else self.root])
            self.root = shared[: shared.rfind("/") + 1]
        digits, digest = twelve_digits_in(item.name), item.digest >> 1  # SQLite's integers have a sign
        return self._insert("items", None, key, item.name, digits, item.url, digest, pickle.dumps(item))

    def index_items(self) -> None:
        self._db.executescript(_ITEM_INDEXES)

    def item(self, number: int) -> Item:
        return pickle.loads(self._value("SELECT pickled FROM items WHERE number = ?", number))

    def replace_item(self, number: int, item: Item) -> None:
        self._run("UPDATE items SET pickled = ? WHERE number = ?", pickle.dumps(item), number)

    def set_digest(self, item: int, digest: int) -> None:
        self._run("UPDATE items SET digest = ? WHERE number = ?", digest >> 1, item)

    def named(self, name: str) -> dict[int, str]:
        """The names of the items that a name may mean, by their numbers."""
        shorter, *longer = keys_to_search(name := without_surrogates(name))
        names = self._names("path >= ? AND path < ?", *longer)
        for key, folder in zip(shorter, longer[0].split("/")[1:], strict=False):
            if folder not in self._folders:  # if that folder is here, the file beside it is another
                names |= self._names("path = ?", key)
        return {number: names[number] for number in closest(name, names)}

    def numbered(self, digits: int | None) -> dict[int, str]:
        return self._names("digits = ?", digits)

    def downloaded_from(self, url: str) -> dict[int, str]:
        return self._names("url = ? AND url != ''", url)

    def link(self, record: int, items: Iterable[int]) -> None:
        self._db.executemany("INSERT INTO links VALUES (?, ?)", ((record, item) for item in items))

    def unlink(self, items: list[int]) -> None:
        """Leave these items out, and with them the images that have no other."""
        self._db.executemany("DELETE FROM links WHERE item = ?", ([item] for item in items))

    def copies_of(self, item: int) -> list[int]:
        """All the items of this item's image."""
        query = "SELECT item FROM links WHERE record IN (SELECT record FROM links WHERE item = ?)"
        return [number for (number,) in self._run(query, item)]

    def linked_items(self) -> Iterator[tuple[int, Item]]:
        return self._items(_LINKED_ITEM)

    def unlinked_count(self) -> int:
        return self._value(f"SELECT count(*) FROM items WHERE NOT {_LINKED_ITEM}")

    def identical_items(self, limit: int) -> Iterator[tuple[int, Item]]:
        """The items whose digest more than `limit` images share."""
        shared = (
            "SELECT digest FROM links JOIN items ON number = item WHERE digest"
            " GROUP BY digest HAVING count(DISTINCT record) > ?"
        )
        return self._items(f"{_LINKED_ITEM} AND digest IN ({shared})", limit)

    def resolve_ids(self) -> None:
        """Make twelve digits a COCO id if the whole corpus is COCO's, and refuse an id of two files."""
        condition = f"coco_id IS NULL AND {_LINKED_RECORD} AND id || file GLOB '*{'[0-9]' * 12}*'"
        candidates = partial(self.records, condition)
        names = (name for (name,) in self._run("SELECT name FROM items WHERE digits IS NOT NULL"))
        if is_coco_corpus(chain(names, (record.name for _, record in candidates()))):
            for number, record in list(candidates()):
                if coco_id := twelve_digits_in(record.name):
                    own_id = str(coco_id) if twelve_digits_in(record.id) == coco_id else record.id
                    self._run(
                        "UPDATE records SET id = ?, coco_id = ? WHERE number = ?", own_id, coco_id, number
                    )
        query = f"SELECT id, min(file), max(file) FROM records WHERE {_LINKED_RECORD} GROUP BY id"
        if twice := self._run(f"{query} HAVING count(*) > 1").fetchone():
            raise InputError("id {} names both {} and {}".format(*twice))

    def shuffle(self) -> None:
        """Order the images by a hash of their ids, so that neither the input's order nor the parts matter."""
        self._db.create_function("digest", 1, lambda text: digest_of(text.encode()) >> 1, deterministic=True)
        order = f"SELECT number FROM records WHERE {_LINKED_RECORD} ORDER BY digest(id), id"
        self._run(f"CREATE TABLE shuffled AS {order}")

    def entries(self, positions: range) -> Iterator[Entry]:
        for position in positions:
            [(number, record)] = self.records(
                "number = (SELECT * FROM shuffled WHERE rowid = ?)", position + 1
            )
            texts = self._run("SELECT text FROM captions WHERE record = ? ORDER BY rowid", number)
            record.captions = [text for (text,) in texts]
            items = self._items("number IN (SELECT item FROM links WHERE record = ?)", number)
            yield Entry(record, [item for _, item in items])

    def sha256(self) -> str:
        """Hash all names and captions and a few images' bytes, but not where the files are kept."""
        digest = hashlib.sha256()
        for position, (record, items) in enumerate(self.entries(range(len(self)))):
            extents = [(item.name, item.offset, item.length, item.details, item.boxes) for item in items]
            described = [record.id, record.file, record.coco_id, record.captions, extents]
            digest.update(json.dumps(described).encode())
            if position < _PROBED_IMAGES:
                with suppress(InputError):  # it is named and counted when its shard is written
                    digest.update(items[0].content())
        return digest.hexdigest()

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._db.execute(statement, values)
        except UnicodeEncodeError:  # half an emoji, or a name that is not UTF-8
            mended = [without_surrogates(value) if isinstance(value, str) else value for value in values]
            return self._db.execute(statement, mended)

    def _insert(self, table: str, *values: Any) -> int:
        return (
            self._run(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", *values).lastrowid or 0
        )

    def _value(self, query: str, *values: Any) -> Any:
        return self._run(query, *values).fetchone()[0]

    def _names(self, condition: str, *values: Any) -> dict[int, str]:
        return dict(self._run(f"SELECT number, name FROM items WHERE {condition}", *values))

    def _items(self, condition: str, *values: Any) -> Iterator[tuple[int, Item]]:
        rows = self._run(f"SELECT number, pickled FROM items WHERE {condition} ORDER BY number", *values)
        return ((number, pickle.loads(pickled)) for number, pickled in rows)
