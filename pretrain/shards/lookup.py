"""Finding an image in the shards by any of the names that a question may use."""

from collections import defaultdict
from pathlib import Path

from pretrain.corpora.records import coco_id_in, image_id
from pretrain.errors import InputError
from pretrain.shards.reader import Shards


class ImageLookup:
    def __init__(self, shards: Shards) -> None:
        self._by_id: dict[str, list[tuple[int, Path, int | None]]] = defaultdict(list)
        self._by_file: dict[str, list[tuple[int, Path, int | None]]] = defaultdict(list)
        self._by_coco_id: dict[str, int] = {}
        for number, (folder, record) in enumerate(shards.records()):
            self._by_id[record.id].append((number, folder, record.coco_id))
            if record.file:
                self._by_file[image_id(record.file)].append((number, folder, record.coco_id))
            if record.coco_id is not None:
                self._by_coco_id.setdefault(str(record.coco_id), number)

    def find(self, name: str | int) -> int | None:
        """The image's number. A file name is matched to files first, anything else to ids first."""
        key = image_id(name)
        if coco_id_in(str(name)) is not None and key in self._by_coco_id:
            return self._by_coco_id[key]
        tables = (self._by_id, self._by_file) if key == str(name) else (self._by_file, self._by_id)
        matches = tables[0].get(key) or tables[1].get(key)
        if not matches:
            return self._by_coco_id.get(key)
        (number, folder, coco_id), *others = matches
        for _, other_folder, other_coco_id in others:
            # Ids are scoped to their corpus: only a shared COCO id shows that two are one picture.
            if coco_id is None or coco_id != other_coco_id:
                raise InputError(f"image {name} is ambiguous: both {folder} and {other_folder} have one")
        return number
