"""Finding the record that a name means: an id, a file name or a COCO id."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pretrain.common.errors import InputError
from pretrain.corpora.names import NameIndex, is_bare_twelve_digits, is_coco_corpus, same_image
from pretrain.corpora.records import Record, clean_name, coco_id_in, image_id, twelve_digits_in

Name = int | str

_AS_ID, _AS_FILE, _AS_COCO_ID = range(3)


class ImageLookup:
    """An index of some records by id, file name and COCO id.

    A name such as `dog.jpg` is clearly a file's. A bare `42` may be an id, a file's stem or a COCO id.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = list(records)
        # Imported features have no file, and their id is what is left of its name.
        self._files = NameIndex(record.file or record.id for record in self.records)
        self._ids, self._coco_ids, self._padded = (defaultdict[str, list[int]](list) for _ in range(3))
        is_coco = is_coco_corpus(self._files.names)
        for number, (record, name) in enumerate(zip(self.records, self._files.names, strict=True)):
            self._ids[record.id].append(number)
            if record.coco_id is not None:
                self._coco_ids[str(record.coco_id)].append(number)
            elif (digits := twelve_digits_in(name)) is not None:
                (self._coco_ids if is_coco or coco_id_in(name) else self._padded)[str(digits)].append(number)

    def find_all(self, names: Sequence[Name]) -> list[int | None]:
        """Find many names. Bare ones must be of one kind, or a renumbered COCO subset would half match."""
        matches = {name: self._readings(name) for name in dict.fromkeys(names)}
        kinds = [_AS_ID, _AS_FILE, _AS_COCO_ID]
        if all(set(own) & set(coco) for own, by_file, coco in matches.values() if own or by_file or coco):
            kinds = [_AS_COCO_ID]  # COCO itself is here, so these are not Visual Genome's colliding ids
        hits = {kind: sum(bool(found[kind]) for found in matches.values()) for kind in kinds}
        best = [kind for kind in kinds if hits[kind] == max(hits.values())]
        numbers = {
            name: self._only(name, candidates)
            for name, found in matches.items()
            if found[best[0]] and (candidates := [number for kind in best for number in found[kind]])
        }
        self._check_distinct(numbers)
        return list(map(numbers.get, names))

    def _readings(self, given: Name) -> tuple[list[int], list[int], list[int]]:
        """The records that a name finds as an id, as a file and as a COCO id."""
        name = clean_name(given)
        key, digits = image_id(name), twelve_digits_in(name)
        if key == name and digits is None:
            by_file = self._files.find(name) or self._padded.get(name, [])
            return self._ids.get(name, []), by_file, self._coco_ids.get(name, [])
        by_number = self._coco_ids.get(str(digits), [])
        if not is_bare_twelve_digits(name):
            found = by_number or self._files.find(name) or self._ids.get(key, [])
        elif not (found := self._files.find(name) or self._ids.get(key, [])):
            numbers = by_number or self._ids.get(str(digits), [])
            found = [number for number in numbers if not is_bare_twelve_digits(self._files.names[number])]
        return found, found, found

    def _only(self, name: Name, numbers: list[int]) -> int:
        """The first of the records that a name finds, which must all be one image."""
        for number in numbers:
            first, other = self.records[numbers[0]], self.records[number]
            # Ids are scoped to their corpus: only a COCO id or the bytes show two records to be one image.
            is_same = first.coco_id == other.coco_id is not None or first.digest == other.digest != 0
            if first is not other and not is_same:
                both = " or ".join(f"id {each.id} ({each.file or 'no file'})" for each in (first, other))
                raise InputError(f"image {name} is ambiguous: it may be {both}; name images by their paths")
        return min(numbers)

    def _check_distinct(self, numbers: dict[Name, int]) -> None:
        """Refuse two files, such as `front/1.jpg` and `back/1.jpg`, that both find the one `1.jpg`."""
        longest: dict[int, str] = {}
        for name, number in numbers.items():
            if "/" in (path := clean_name(name)):
                if not same_image(other := longest.setdefault(number, path), path):
                    found = self._files.names[number]
                    raise InputError(f"{other} and {path} are two files, but both find {found}")
                longest[number] = max(other, path, key=lambda each: each.count("/"))
