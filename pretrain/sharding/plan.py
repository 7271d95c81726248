"""The plan of a sharding job: its images, with their captions and where to read them, in shuffled order.

It lives in a temporary SQLite file, so memory does not grow with the corpus, and a kill leaves nothing.
"""

import hashlib
import json
import posixpath
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from pretrain.common.errors import InputError
from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.names import closest, is_coco_corpus, keys_to_search, path_key, same_image
from pretrain.corpora.records import Record, clean_name, is_absolute, twelve_digits_in
from pretrain.sharding.sources import Item, digest_of
from sgparse.safe_text import without_surrogates

_PROBED_IMAGES = 16
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -131072;
    CREATE TABLE records (number INTEGER PRIMARY KEY, id, file, coco_id, url, neighbour, ambiguous DEFAULT 0);
    CREATE TABLE other_splits (id, file, coco_id, url);
    CREATE TABLE merged (record INTEGER PRIMARY KEY, owner);
    CREATE TABLE captions (record, text);
    CREATE TABLE items (number INTEGER PRIMARY KEY, path TEXT, name, digits, url, item, boxes, digest);
    CREATE TABLE links (record, item);
    CREATE INDEX records_by_id ON records (id);
    CREATE INDEX records_by_url ON records (url) WHERE url != '';
    CREATE INDEX items_by_digest ON items (digest, name) WHERE digest != 0;
    CREATE INDEX links_by_item ON links (item);
    CREATE INDEX links_by_record ON links (record);
"""
_ITEM_INDEXES = """
    CREATE INDEX IF NOT EXISTS items_by_path ON items (path);
    CREATE INDEX IF NOT EXISTS items_by_digits ON items (digits) WHERE digits IS NOT NULL;
    CREATE INDEX IF NOT EXISTS items_by_url ON items (url) WHERE url != '';
"""
_IDENTICAL = """
    WITH images AS (SELECT record, number, digest FROM links JOIN items ON number = links.item WHERE digest),
        identical AS (SELECT * FROM images WHERE digest IN
            (SELECT digest FROM images GROUP BY digest HAVING count(DISTINCT record) > ?))
"""
_DOWNLOADED = """
    record IN (SELECT number FROM records WHERE url != '')
        OR number IN (SELECT number FROM items WHERE url != '')
"""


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
        self.root: str | None = None
        """What the items' names start with, where they are whole paths on someone's machine."""

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return self._value("SELECT count(DISTINCT record) FROM links")

    def add_record(self, record: Record) -> int:
        """Add a record, and return its number. Records of one id and file become one."""
        identifier, file, url = map(without_surrogates, (record.id, record.file, record.url))
        query = "SELECT number, file, url FROM records WHERE id = ? ORDER BY file != ? LIMIT 1"
        known = self._db.execute(query, [identifier, file]).fetchone()
        if known and url != known[2]:  # one name for two URLs: nobody can tell whose download it is
            self._db.execute("UPDATE records SET ambiguous = 1 WHERE number = ?", [number := known[0]])
        elif known and file == known[1]:
            number = known[0]
        elif known and not same_image(file, known[1]):
            raise InputError(f"{record.place}: id {identifier} names both {known[1]} and {file}")
        else:  # whether another spelling is the same file shows when both are looked for
            values = (identifier, file, record.coco_id, url, without_surrogates(record.neighbour))
            number = self._insert(
                "records (id, file, coco_id, url, neighbour) VALUES (?, ?, ?, ?, ?)", values
            )
        self._db.executemany(
            "INSERT INTO captions VALUES (?, ?)",
            ((number, without_surrogates(text)) for text in record.captions),
        )
        return number

    def add_record_of_other_split(self, record: Record) -> None:
        names = map(without_surrogates, (record.id, record.file, record.url))
        self._insert("other_splits (id, file, url, coco_id) VALUES (?, ?, ?, ?)", (*names, record.coco_id))

    def add_item(self, item: Item) -> int:
        name = without_surrogates(item.name)
        key, url = path_key(name), without_surrogates(item.url)
        self._folders.update(key.split("/")[1:-1][-1:])
        if is_absolute(name):
            shared = posixpath.commonprefix(
                [path := clean_name(name), path if self.root is None else self.root]
            )
            self.root = shared[: shared.rfind("/") + 1]
        values = (key, name, twelve_digits_in(name), url, json.dumps(item), item.digest >> 1)
        return self._insert("items (path, name, digits, url, item, digest) VALUES (?, ?, ?, ?, ?, ?)", values)

    def index_items(self) -> None:
        self._db.executescript(_ITEM_INDEXES)

    def link(self, record: int, items: Iterable[int]) -> None:
        self._db.executemany("INSERT INTO links VALUES (?, ?)", ((record, item) for item in items))

    def rename(self, record: int, file: str) -> None:
        self._db.execute("UPDATE records SET file = ? WHERE number = ?", [without_surrogates(file), record])

    def merge(self, record: int, owner: int) -> None:
        """Give a record's captions to another that names the same image."""
        self._insert("merged VALUES (?, ?)", (record, owner))

    def set_digest(self, item: int, digest: int) -> None:
        self._db.execute("UPDATE items SET digest = ? WHERE number = ?", [digest >> 1, item])

    def identical_items(self, limit: int) -> Iterator[tuple[int, Item]]:
        """The items whose digest more than `limit` images share."""
        for (number,) in self._db.execute(f"{_IDENTICAL} SELECT number FROM identical", [limit]).fetchall():
            yield from self._items("number = ?", number).items()

    def unlink_identical(self, limit: int, *, only_downloads: bool) -> None:
        """Drop the images whose digest more than `limit` share."""
        records = f"SELECT record FROM identical WHERE {_DOWNLOADED if only_downloads else 'true'}"
        self._db.execute(f"{_IDENTICAL} DELETE FROM links WHERE record IN ({records})", [limit])

    def set_boxes(self, item: int, boxes: GivenBoxes) -> None:
        self._db.execute("UPDATE items SET boxes = ? WHERE number = ?", [json.dumps(boxes), item])

    def unlink_items_without_boxes(self) -> None:
        self._db.execute("DELETE FROM links WHERE item IN (SELECT number FROM items WHERE boxes IS NULL)")

    def records(self) -> Iterator[tuple[int, Record, bool]]:
        """Yield each record's number, its names without captions, and whether several URLs share them."""
        rows = self._db.execute("SELECT * FROM records")
        for number, name, file, coco_id, url, neighbour, ambiguous in rows:
            yield number, Record(name, file, [], coco_id, url, neighbour=neighbour), bool(ambiguous)

    def records_of_other_splits(self) -> Iterator[Record]:
        for identifier, file, coco_id, url in self._db.execute("SELECT DISTINCT * FROM other_splits"):
            yield Record(identifier, file, [], coco_id, url)

    def has_captions(self) -> bool:
        owners = "SELECT record FROM links UNION ALL SELECT record FROM merged"
        return bool(self._value(f"SELECT EXISTS (SELECT 1 FROM captions WHERE record IN ({owners}))"))

    def record_like(self, item: Item) -> Record | None:
        """The record of an earlier item with the same URL, or with the same name and bytes."""
        query = "SELECT min(number) FROM items WHERE digest != 0 AND digest = ? AND name = ?"
        twin = item.digest and self.owner_of(
            self._value(query, item.digest >> 1, without_surrogates(item.name))
        )
        return twin[1] if twin else self._record("url = ? AND url != ''", without_surrogates(item.url))

    def has_id(self, identifier: str) -> bool:
        return bool(self._value("SELECT count(*) FROM records WHERE id = ?", without_surrogates(identifier)))

    def owner_of(self, item: int) -> tuple[int, Record] | None:
        number = self._value("SELECT min(record) FROM links WHERE item = ?", item)
        return (number, record) if (record := self._record("number = ?", number)) else None

    def linked_items(self) -> Iterator[tuple[int, Item]]:
        """The first item of each image."""
        for (number,) in self._db.execute("SELECT min(item) FROM links GROUP BY record ORDER BY 1"):
            yield from self._items("number = ?", number).items()

    def items_at(self, url: str) -> dict[int, Item]:
        return self._items("url = ? AND url != ''", url)

    def items_numbered(self, digits: int | None) -> dict[int, Item]:
        """The items whose names are this number in twelve digits, as COCO's are."""
        return self._items("digits = ?", digits)

    def items_named(self, name: str) -> dict[int, Item]:
        """The items that a name may mean, by the rule of `corpora.names`."""
        shorter, *longer = keys_to_search(name := without_surrogates(name))
        items = self._items("path >= ? AND path < ?", *longer)
        for key, folder in zip(shorter, longer[0].split("/")[1:], strict=False):
            if folder not in self._folders:  # if that folder is here, the file beside it is another
                items |= self._items("path = ?", key)
        return {
            number: items[number] for number in closest(name, {n: item.name for n, item in items.items()})
        }

    def unlinked_items(self) -> int:
        return self._value("SELECT count(*) FROM items WHERE number NOT IN (SELECT item FROM links)")

    def resolve_ids(self) -> None:
        """Make twelve digits a COCO id if the whole corpus is COCO's, and refuse an id of two files."""
        linked = "number IN (SELECT record FROM links)"
        query = (
            f"SELECT number, id, file FROM records WHERE coco_id IS NULL AND {linked} AND id || file GLOB ?"
        )
        candidates = partial(self._db.execute, query, [f"*{'[0-9]' * 12}*"])
        names = (name for (name,) in self._db.execute("SELECT name FROM items WHERE digits IS NOT NULL"))
        if is_coco_corpus(chain(names, (file or identifier for _, identifier, file in candidates()))):
            for number, identifier, file in candidates().fetchall():
                if coco_id := twelve_digits_in(file or identifier):
                    identifier = str(coco_id) if twelve_digits_in(identifier) == coco_id else identifier
                    update = "UPDATE records SET id = ?, coco_id = ? WHERE number = ?"
                    self._db.execute(update, [identifier, coco_id, number])
        query = f"SELECT id, min(file), max(file) FROM records WHERE {linked} GROUP BY id HAVING count(*) > 1"
        if twice := self._db.execute(query).fetchone():
            raise InputError("id {} names both {} and {}".format(*twice))

    def shuffle(self) -> None:
        """Order the images by a hash of their ids, so that neither the input's order nor the parts matter."""
        self._db.create_function("digest", 1, lambda text: digest_of(text.encode()) >> 1, deterministic=True)
        self._db.executescript("""
            UPDATE captions SET record = (SELECT owner FROM merged WHERE merged.record = captions.record)
                WHERE record IN (SELECT record FROM merged);
            CREATE INDEX captions_by_record ON captions (record);
            CREATE TABLE shuffled (position INTEGER PRIMARY KEY, record);
            INSERT INTO shuffled (record) SELECT number FROM records
                WHERE number IN (SELECT record FROM links) ORDER BY digest(id), id;
        """)

    def entries(self, positions: range) -> Iterator[Entry]:
        rows = self._db.execute(
            "SELECT number, id, file, coco_id, url FROM shuffled JOIN records ON number = record"
            " WHERE position > ? AND position <= ? ORDER BY position",
            (positions.start, positions.stop),
        )
        for number, identifier, file, coco_id, url in rows:
            texts = self._db.execute("SELECT text FROM captions WHERE record = ? ORDER BY rowid", [number])
            items = self._items("number IN (SELECT item FROM links WHERE record = ?)", number)
            yield Entry(
                Record(identifier, file, [text for (text,) in texts], coco_id, url), [*items.values()]
            )

    def sha256(self) -> str:
        """Hash all names and captions and a few images' bytes, but not where the files are kept."""
        digest = hashlib.sha256()
        for position, (record, items) in enumerate(self.entries(range(len(self)))):
            extents = [(item.name, item.offset, item.length, item.details, item.boxes) for item in items]
            digest.update(
                json.dumps([record.id, record.file, record.coco_id, record.captions, extents]).encode()
            )
            if position < _PROBED_IMAGES:
                with suppress(InputError):  # it is named and counted when its shard is written
                    digest.update(items[0].content())
        return digest.hexdigest()

    def _insert(self, statement: str, values: tuple[Any, ...]) -> int:
        return self._db.execute(f"INSERT INTO {statement}", values).lastrowid or 0

    def _value(self, query: str, *values: Any) -> Any:
        return self._db.execute(query, values).fetchone()[0]

    def _record(self, condition: str, value: Any) -> Record | None:
        rows = self._db.execute(f"SELECT id, file, coco_id, url FROM records WHERE {condition}", [value])
        return next((Record(name, file, [], coco_id, url) for name, file, coco_id, url in rows), None)

    def _items(self, condition: str, *values: Any) -> dict[int, Item]:
        rows = self._db.execute(f"SELECT number, item, boxes FROM items WHERE {condition}", values)
        return {
            number: Item(*json.loads(item))._replace(boxes=boxes and GivenBoxes(*json.loads(boxes)))
            for number, item, boxes in sorted(rows)
        }
