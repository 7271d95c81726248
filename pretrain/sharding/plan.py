"""Which images a corpus will hold, with their captions and where to read them, in shuffled order.

It lives in a temporary SQLite file, so memory does not grow with the corpus, and a kill leaves nothing.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pretrain.corpora.layouts.coco_boxes import GivenBoxes
from pretrain.corpora.records import Record, coco_id_in, without_image_suffix
from pretrain.errors import InputError
from pretrain.sharding.sources import Item, digest_of

_PROBED_IMAGES = 16
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -131072;
    CREATE TABLE records (number INTEGER PRIMARY KEY, id UNIQUE, file, coco_id, url, ambiguous DEFAULT 0);
    CREATE TABLE captions (record, text);
    CREATE TABLE items (number INTEGER PRIMARY KEY, path TEXT, coco_id, url, item, boxes);
    CREATE TABLE links (record, item);
    CREATE INDEX records_by_url ON records (url) WHERE url != '';
    CREATE INDEX links_by_item ON links (item);
"""
_ITEM_INDEXES = """
    CREATE INDEX IF NOT EXISTS items_by_path ON items (path);
    CREATE INDEX IF NOT EXISTS items_by_coco_id ON items (coco_id) WHERE coco_id IS NOT NULL;
    CREATE INDEX IF NOT EXISTS items_by_url ON items (url) WHERE url != '';
"""


class Entry(NamedTuple):
    record: Record
    items: list[Item]
    """The first that can be read is used."""


def _storable(text: str) -> str:
    """Without the lone surrogates that JSON's escapes and file names can hold."""
    return text.encode(errors="replace").decode()


def _path_key(name: str) -> str:
    """`a/b/c.jpg` as `c/b/a/`: the paths that end alike then stand together in an index."""
    return "/".join(reversed(without_image_suffix(_storable(name)).split("/"))) + "/"


class Plan:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return self._value("SELECT count(DISTINCT record) FROM links")

    def add_record(self, record: Record) -> int:
        """Records of one id become one. Returns its number."""
        identifier, file, url = map(_storable, (record.id, record.file, record.url))
        known = self._db.execute(
            "SELECT number, file, url FROM records WHERE id = ?", [identifier]
        ).fetchone()
        if not known:
            values = (identifier, file, record.coco_id, url)
            number = self._insert("records (id, file, coco_id, url) VALUES (?, ?, ?, ?)", values)
        elif url != known[2]:  # one name for two URLs: nobody can tell whose download it is
            self._db.execute("UPDATE records SET ambiguous = 1 WHERE number = ?", [number := known[0]])
        elif file != known[1] and not coco_id_in(file) == coco_id_in(known[1]) is not None:
            raise InputError(f"{record.place}: id {identifier} names both {known[1]} and {file}")
        else:
            number = known[0]
        self._db.executemany(
            "INSERT INTO captions VALUES (?, ?)", ((number, _storable(text)) for text in record.captions)
        )
        return number

    def add_item(self, item: Item) -> int:
        values = (_path_key(item.name), coco_id_in(item.name), _storable(item.url), json.dumps(item))
        return self._insert("items (path, coco_id, url, item) VALUES (?, ?, ?, ?)", values)

    def index_items(self) -> None:
        self._db.executescript(_ITEM_INDEXES)

    def link(self, record: int, items: Iterable[int]) -> None:
        self._db.executemany("INSERT INTO links VALUES (?, ?)", ((record, item) for item in items))

    def set_boxes(self, item: int, boxes: GivenBoxes) -> None:
        self._db.execute("UPDATE items SET boxes = ? WHERE number = ?", [json.dumps(boxes), item])

    def unlink_items_without_boxes(self) -> None:
        self._db.execute("DELETE FROM links WHERE item IN (SELECT number FROM items WHERE boxes IS NULL)")

    def records(self) -> Iterator[tuple[int, Record, bool]]:
        """Each record's number, its names without captions, and whether several URLs share them."""
        for number, identifier, file, coco_id, url, ambiguous in self._db.execute("SELECT * FROM records"):
            yield number, Record(identifier, file, [], coco_id, url), bool(ambiguous)

    def has_id(self, identifier: str) -> bool:
        return bool(self._value("SELECT count(*) FROM records WHERE id = ?", _storable(identifier)))

    def record_at(self, url: str) -> Record | None:
        return self._record("url = ? AND url != ''", _storable(url))

    def owner_of(self, item: int) -> Record | None:
        return self._record("number = (SELECT record FROM links WHERE item = ?)", item)

    def items_at(self, url: str) -> dict[int, Item]:
        return self._items("url = ? AND url != ''", url)

    def items_of_coco(self, coco_id: int | None) -> dict[int, Item]:
        return self._items("coco_id = ?", coco_id)

    def items_named(self, name: str) -> dict[int, Item]:
        """With any image suffix, or none."""
        return self._items("path = ?", _path_key(name))

    def items_in_subfolders(self, name: str) -> dict[int, Item]:
        key = _path_key(name)
        return self._items("path > ? AND path < ?", key, f"{key[:-1]}0")  # "0" follows "/"

    def unlinked_items(self) -> int:
        return self._value("SELECT count(*) FROM items WHERE number NOT IN (SELECT item FROM links)")

    def shuffle(self) -> None:
        """By a hash of the id: the order depends neither on that of the input nor on the parts."""
        self._db.create_function("digest", 1, lambda text: digest_of(text.encode()) >> 1, deterministic=True)
        self._db.executescript("""
            CREATE INDEX captions_by_record ON captions (record);
            CREATE INDEX links_by_record ON links (record);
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
        """Of all names and captions and of a few images' bytes, but not of where the files are kept."""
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
        row = self._db.execute(
            f"SELECT id, file, coco_id, url FROM records WHERE {condition}", [value]
        ).fetchone()
        return Record(row[0], row[1], [], row[2], row[3]) if row else None

    def _items(self, condition: str, *values: Any) -> dict[int, Item]:
        rows = self._db.execute(f"SELECT number, item, boxes FROM items WHERE {condition}", values)
        return {
            number: Item(*json.loads(item))._replace(boxes=boxes and GivenBoxes(*json.loads(boxes)))
            for number, item, boxes in sorted(rows)
        }
