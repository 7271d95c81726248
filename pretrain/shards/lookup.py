"""Finding images by the names that questions and feature rows use for them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from pretrain.corpora.records import Record, coco_id_in, image_id
from pretrain.errors import InputError, first_few

Name = int | str


class ImageLookup:
    """A name such as `dog.jpg` is clearly a file's. A bare `42` may be an id, a file's stem or a COCO id."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = list(records)
        self._schemes: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
        self._ids, self._files, self._coco_ids = self._schemes
        for number, record in enumerate(self.records):
            self._ids[record.id].append(number)
            # Imported features have no file, and their id is what is left of its name.
            self._files[image_id(record.file) if record.file else record.id].append(number)
            if record.coco_id is not None:
                self._coco_ids[str(record.coco_id)].append(number)

    def find(self, name: Name) -> int | None:
        """The number of the one record that `name` can mean."""
        numbers = [number for scheme in self._schemes for number in self._matches(name, scheme)]
        return self._only(name, numbers) if numbers else None

    def find_all(self, names: Sequence[Name]) -> list[int]:
        """Bare names must all be of one kind, or a renumbered COCO subset would be matched half right."""
        readings = [[self._matches(name, scheme) for name in names] for scheme in self._schemes]
        by_id, _, by_coco_id = readings
        if all(set(own) & set(coco) for own, coco in zip(by_id, by_coco_id, strict=True)):
            readings = [by_coco_id]  # COCO itself is here, so these are not Visual Genome's colliding ids
        if complete := [reading for reading in readings if all(reading)]:
            return [
                self._only(name, list(chain(*found))) for name, *found in zip(names, *complete, strict=True)
            ]
        best = max(readings, key=lambda reading: sum(map(bool, reading)))
        missing = [name for name, matches in zip(names, best, strict=True) if not matches]
        raise InputError(f"{len(missing)} of its images are missing: {first_few(missing)}")

    def _matches(self, name: Name, scheme: dict[str, list[int]]) -> list[int]:
        key = image_id(name)
        if key == str(name):
            return scheme.get(key, [])
        if coco_id_in(str(name)) is not None and key in self._coco_ids:
            return self._coco_ids[key]
        return self._files.get(key) or self._ids.get(key, [])

    def _only(self, name: Name, numbers: list[int]) -> int:
        for number in numbers:
            first, other = self.records[numbers[0]], self.records[number]
            # Ids are scoped to their corpus: only a shared COCO id shows that two records are one picture.
            if first is not other and (first.coco_id is None or first.coco_id != other.coco_id):
                both = " or ".join(
                    f"id {record.id} ({record.file or 'no file'})" for record in (first, other)
                )
                raise InputError(f"image {name} is ambiguous: it may be {both}; name images by their files")
        return min(numbers)
