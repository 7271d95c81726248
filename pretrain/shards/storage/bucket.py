"""Whole files at URLs: finding and downloading them, and writing them into a folder of a bucket."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pretrain.common.errors import InputError
from pretrain.common.files import make_folder, reading, writing
from pretrain.shards.storage.location import Url
from pretrain.shards.storage.reading import fetch

_RANGE_BYTES, _RANGES_TOGETHER = 16 * 2**20, 16


class RemoteFile(NamedTuple):
    """A file at a URL. Its `tag` changes with its content, where the store tells one."""

    url: Url
    size: int
    tag: str = ""

    def __str__(self) -> str:
        return str(self.url)

    def download(self, path: Path) -> None:
        ranges = [
            (self.url, at, min(_RANGE_BYTES, self.size - at)) for at in range(0, self.size, _RANGE_BYTES)
        ]
        with writing(path), path.open("wb") as file:
            for first in range(0, len(ranges), _RANGES_TOGETHER):
                some = ranges[first : first + _RANGES_TOGETHER]
                file.writelines(fetch("extent_of", some, some[0][2]))


class Bucket:
    """The files under `url`, each whole or absent. A failed request is repeated for `patience` seconds."""

    def __init__(self, url: Url, patience: float | None = None) -> None:
        self.url, self._patience = url, patience

    def __str__(self) -> str:
        return str(self.url)

    def files(self, prefix: str = "") -> dict[str, RemoteFile]:
        """List the files whose names start with `prefix`, at any depth."""
        files, token = dict[str, RemoteFile](), ""
        while token is not None:
            ((page, token),) = fetch("page_of_listing", [(self.url, prefix, token)], patience=self._patience)
            files |= {name: RemoteFile(self.url / name, size, tag) for name, size, tag in page}
        return files

    def read(self, names: Iterable[str]) -> list[bytes]:
        return fetch("content_of", [(self.url / name,) for name in names], patience=self._patience)

    def upload(self, paths: Mapping[str, Path]) -> None:
        largest = 0
        for path in paths.values():
            with reading(path):
                largest = max(largest, path.stat().st_size)
        fetch("put", [(self.url / name, path) for name, path in paths.items()], largest, self._patience)

    def delete(self, names: Iterable[str]) -> None:
        fetch("delete", [(self.url / name,) for name in names], patience=self._patience)


def files_at(urls: Sequence[Url], suffixes: tuple[str, ...] = ("",)) -> list[RemoteFile]:
    """Find the file at each URL. In a bucket it may hold `*`, or name a folder of files with `suffixes`."""
    _check_names_differ(urls)
    web = [url for url in urls if url.scheme != "s3"]
    files = list(map(RemoteFile, web, fetch("size_of", [(url,) for url in web])))
    files += [file for url in urls if url.scheme == "s3" for file in _matches_in_bucket(url, suffixes)]
    return sorted(set(files), key=str)


def _matches_in_bucket(url: Url, suffixes: tuple[str, ...]) -> list[RemoteFile]:
    pattern = url.path.removeprefix("/")

    def matches(name: str) -> bool:
        is_in_folder = name.startswith(f"{pattern}/".lstrip("/")) and "/." not in name
        is_named = name == pattern or ("*" in pattern and fnmatchcase(name, pattern))
        return is_named or (is_in_folder and name.lower().endswith(suffixes))

    listed = Bucket(replace(url, path="")).files(pattern.partition("*")[0])
    if not (found := [file for name, file in listed.items() if matches(name)]):
        raise InputError(f"{url}: no such file")
    return found


@contextmanager
def local_copies(files: Sequence[Path | RemoteFile]) -> Iterator[list[Path]]:
    """Download the remote ones for the length of a block. An error in it then names their URLs."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    _check_names_differ([file.url for file in remote])  # they may come from several calls of `files_at`
    # Without downloads, a killed job leaves no folder behind.
    with tempfile.TemporaryDirectory() if remote else nullcontext("") as folder:
        paths = [file if isinstance(file, Path) else _copy_under(folder, file) for file in files]
        try:
            yield paths
        except InputError as error:
            for scheme in {file.url.scheme for file in remote}:
                error.args = (str(error).replace(f"{folder}/{scheme}/", f"{scheme}://"),)
            raise


def _copy_under(folder: str, file: RemoteFile) -> Path:
    parts = [part for part in unquote(file.url.path).split("/") if part != ".."]
    path = Path(folder, file.url.scheme, file.url.host, *parts)
    make_folder(path.parent)
    file.download(path)
    return path


def _check_names_differ(urls: Sequence[Url]) -> None:
    """Refuse URLs that only a login or a query tells apart: neither may become a part of a file's name."""
    named: dict[str, Url] = {}
    for url in urls:
        if named.setdefault(str(url), url) != url:
            raise InputError(f"{url}: is given with two queries or logins; download those files first")
