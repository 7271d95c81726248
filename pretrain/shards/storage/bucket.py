"""A folder in a bucket, whose files are listed, uploaded, downloaded and deleted by name."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from pretrain.common.files import reading, writing
from pretrain.shards.storage.location import Url
from pretrain.shards.storage.reading import fetch

_RANGE_BYTES, _RANGES_TOGETHER = 16 * 2**20, 16


class Bucket:
    """The files under `url`, each whole or absent. A failed request is repeated for `patience` seconds."""

    def __init__(self, url: Url, patience: float | None = None) -> None:
        self.url, self._patience = url, patience

    def __str__(self) -> str:
        return str(self.url)

    def sizes(self) -> dict[str, int]:
        """List the files at any depth, with their sizes."""
        sizes, token = {}, ""
        while token is not None:
            ((page, token),) = fetch("page_of_listing", [(self.url, token)], patience=self._patience)
            sizes |= page
        return sizes

    def read(self, names: Iterable[str]) -> list[bytes]:
        return fetch("content_of", [(self.url / name,) for name in names], patience=self._patience)

    def download(self, name: str, size: int, path: Path) -> None:
        ranges = [(self.url / name, at, min(_RANGE_BYTES, size - at)) for at in range(0, size, _RANGE_BYTES)]
        with writing(path), path.open("wb") as file:
            for first in range(0, len(ranges), _RANGES_TOGETHER):
                some = ranges[first : first + _RANGES_TOGETHER]
                file.writelines(fetch("extent_of", some, some[0][2], self._patience))

    def upload(self, paths: Mapping[str, Path]) -> None:
        largest = 0
        for path in paths.values():
            with reading(path):
                largest = max(largest, path.stat().st_size)
        fetch("put", [(self.url / name, path) for name, path in paths.items()], largest, self._patience)

    def delete(self, names: Iterable[str]) -> None:
        fetch("delete", [(self.url / name,) for name in names], patience=self._patience)
