"""The output folder while it is unfinished: which job it belongs to, and which shards are done."""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np

from pretrain.common.errors import InputError
from pretrain.common.files import (
    LOCK_FILE,
    locked,
    make_folder,
    read_versioned_json,
    reading,
    remove,
    sha256_of,
    visible_entries,
    write_json,
)
from pretrain.shards.format import (
    FORMAT_VERSION,
    JOB_FILE,
    MANIFEST_FILE,
    WORK_FOLDER,
    IdenticalImages,
    Job,
    Manifest,
    Shard,
    index_path,
    part_path,
    read_job,
    read_manifest,
    tar_path,
)
from pretrain.shards.storage.bucket import Bucket
from pretrain.shards.storage.cache import make_private_folder
from pretrain.shards.storage.location import Location, bucket_url
from pretrain.shards.writer import check_empty

_GROUPS_LISTED, _EXAMPLES_LISTED = 10, 5
_WORK_FILE = re.compile(r"job\.json|(?:part|scan|shard|images)-[0-9a-f]+")
_PART_MARKER = re.compile(rf"{re.escape(WORK_FOLDER)}/part-\d+\.finished")
_SHARD_FILE = re.compile(r"shard-\d+\.(tar|index\.npz)")


class Part(NamedTuple):
    """One of several processes that share a job, from 1."""

    number: int = 1
    total: int = 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


@dataclass
class ShardRecord:
    """The proof that a shard's tar and index were written, with its share of the counts."""

    format_version: int
    shard: Shard
    counts: Counter[str]
    skipped: Counter[str]
    tags: list[str] = field(default_factory=list)
    """The ETags that a bucket gave the tar and the index."""


class Workspace:
    """The output folder, as one part of a job sees it."""

    bucket: Bucket | None = None

    def __init__(self, folder: Path, part: Part) -> None:
        """Refuse a folder that is not for this job to write in. Creates nothing."""
        self.folder, self.part, self.work = folder, part, folder / WORK_FOLDER
        self.scans = self.work
        # Listed first: a part that starts at the same moment writes the job's file before any shard.
        entries = visible_entries(folder)
        job = read_job(folder) or ((manifest := self.manifest()) and manifest.job)
        if entries and not (job and (self.manifest() or all(_SHARD_FILE.fullmatch(e.name) for e in entries))):
            check_empty(folder)
        for path in sorted(self.work.glob("[!.]*")):  # the folder is deleted when the job ends
            if not _WORK_FILE.match(path.name):
                raise InputError(f"{path}: was not written by `shard`; move it, or choose another --out")

    def __str__(self) -> str:
        return str(self.bucket or self.folder)

    def manifest(self) -> Manifest | None:
        return read_manifest(self.folder) if (self.folder / MANIFEST_FILE).exists() else None

    def exclusive(self) -> filelock.BaseFileLock:
        """The lock that keeps the other parts waiting, for a moment."""
        return filelock.FileLock(self.folder / LOCK_FILE)

    @contextmanager
    def claimed(self, job: Job) -> Iterator[None]:
        """Begin or join `job`, as the only writer of our part. The system frees the lock if we die."""
        refusal = f"{self.folder}: another job is writing part {self.part} here"
        try:
            with locked(self.work, f"part-{self.part.number}.lock", refusal):
                with self.exclusive():
                    self._register(job)
                yield
        finally:
            if self.manifest():
                shutil.rmtree(self.work, ignore_errors=True)

    def _register(self, job: Job) -> None:
        if manifest := self.manifest():
            if manifest.job != job:
                check_empty(self.folder)
            return
        earlier = read_job(self.folder)
        if earlier is None or (earlier.parts == 1 and not visible_entries(self.folder)):  # nothing to lose
            write_json(self.folder / JOB_FILE, asdict(job))
        elif earlier != job:
            raise InputError(
                f"{self.folder}: holds a job that was begun with {_difference(earlier, job)};"
                " repeat its command, or choose another --out"
            )
        # Or another part could merge, and clear the records, while we are looking at them.
        part_path(self.folder, self.part.number).unlink(missing_ok=True)

    def record_of(self, name: str) -> ShardRecord | None:
        """A shard's record, if the shard is there as it was written."""
        path = self.work / f"{name}.json"
        tar, index = tar_path(self.folder, name), index_path(self.folder, name)
        if not (path.exists() and tar.exists() and index.exists()):
            return None
        record = read_versioned_json(path, ShardRecord, FORMAT_VERSION)
        is_whole = tar.stat().st_size == record.shard.tar_bytes
        return record if is_whole and sha256_of(index) == record.shard.index_sha256 else None

    def write_record(self, record: ShardRecord) -> None:
        write_json(self.work / f"{record.shard.name}.json", {**vars(record), "shard": asdict(record.shard)})

    def finish_part(self) -> None:
        part_path(self.folder, self.part.number).touch()

    def all_records(self, names: Sequence[str]) -> list[ShardRecord]:
        records = []
        for number, name in enumerate(names):
            if not (record := self.record_of(name)):
                owner = Part(1 + number % self.part.total, self.part.total)
                part_path(self.folder, owner.number).unlink(missing_ok=True)
                raise InputError(
                    f"{tar_path(self.folder, name)}: is missing or damaged; run --part {owner} again"
                )
            records.append(record)
        return records

    def publish(self, manifest: Manifest, empty: Sequence[Shard]) -> None:
        write_json(self.folder / MANIFEST_FILE, asdict(manifest))
        for shard in empty:
            tar_path(self.folder, shard.name).unlink()
            index_path(self.folder, shard.name).unlink()


class BucketWorkspace(Workspace):
    """An output folder in a bucket, where the parts meet without sharing a disk.

    Each shard is written into the local `folder`, uploaded and deleted. That folder also holds copies of the
    job's small files, and an empty file for any other name in the bucket.
    """

    bucket: Bucket

    def __init__(self, bucket: Bucket, folder: Path, part: Part, scans: Path) -> None:
        self.bucket, self.folder = bucket, folder
        remove(folder)
        make_folder(folder / WORK_FOLDER)
        self._fetch_state()
        super().__init__(folder, part)
        self.scans = scans

    def _register(self, job: Job) -> None:
        self._fetch_state()
        super()._register(job)
        if not self.manifest():
            self._upload(self.folder / JOB_FILE)
            self.bucket.delete([self._name(part_path(self.folder, self.part.number))])

    def record_of(self, name: str) -> ShardRecord | None:
        if not (stored := self._files.get(self._name(path := self.work / f"{name}.json"))):
            return None
        stored.download(path)
        record = read_versioned_json(path, ShardRecord, FORMAT_VERSION)
        return record if record.tags == self._tags(name) else None

    def write_record(self, record: ShardRecord) -> None:
        if self.bucket.read([JOB_FILE]) != [(self.folder / JOB_FILE).read_bytes()]:
            raise InputError(f"{self}: another job has begun there meanwhile; choose another --out")
        name = record.shard.name
        self._upload(tar_path(self.folder, name), index_path(self.folder, name))
        tar_path(self.folder, name).unlink()
        self._files |= self.bucket.files(name)
        record.tags = self._tags(name)
        super().write_record(record)
        self._upload(self.work / f"{name}.json")

    def finish_part(self) -> None:
        super().finish_part()
        self._upload(part_path(self.folder, self.part.number))
        self._fetch_state()

    def all_records(self, names: Sequence[str]) -> list[ShardRecord]:
        records = super().all_records(names)
        for path in (index_path(self.folder, name) for name in names):
            self._files[path.name].download(path)
        return records

    def publish(self, manifest: Manifest, empty: Sequence[Shard]) -> None:
        super().publish(manifest, [])
        self._upload(self.folder / MANIFEST_FILE)
        # Of several parts, another may be merging at this moment, and still needs the records.
        used_up = f"{WORK_FOLDER}/" + "scan-" * (self.part.total > 1), *(f"{shard.name}." for shard in empty)
        self.bucket.delete(name for name in self._files if name.startswith(used_up))

    def _fetch_state(self) -> None:
        self._files = self.bucket.files()
        for marker in self.folder.glob(f"{WORK_FOLDER}/*.finished"):
            marker.unlink()
        for name, file in self._files.items():
            if name in (JOB_FILE, MANIFEST_FILE) or _PART_MARKER.fullmatch(name):
                file.download(self.folder / name)
            elif name[0] not in "./":
                (self.folder / name.partition("/")[0]).touch()

    def _tags(self, name: str) -> list[str]:
        files = (self._files.get(path(self.folder, name).name) for path in (tar_path, index_path))
        return [file.tag for file in files if file]

    def _upload(self, *paths: Path) -> None:
        self.bucket.upload({self._name(path): path for path in paths})

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


@contextmanager
def open_workspace(out: Location, part: Part) -> Iterator[Workspace]:
    """Open a folder or a bucket for a part. A bucket's parts on one machine share a temporary folder."""
    if isinstance(out, Path):
        yield Workspace(out, part)
        return
    bucket, key = Bucket(bucket_url(out, "--out")), hashlib.sha256(str(out).encode()).hexdigest()[:16]
    root = Path(tempfile.gettempdir(), f"scenevil-shard-{os.getuid()}-{key}")  # a killed job's is used again
    with reading(root):
        make_private_folder(root)
    folder = root / f"part-{part.number}"
    with (root / "users").open("ab") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        try:
            with locked(root, f"{folder.name}.lock", f"{out}: another job is writing part {part} there"):
                yield BucketWorkspace(bucket, folder, part, root / "scans")
        except InputError as error:
            error.args = (str(error).replace(str(folder), str(out)),)
            raise
        finally:
            with suppress(BlockingIOError):  # the last to leave clears up
                fcntl.flock(users, fcntl.LOCK_UN)
                fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(root, ignore_errors=True)


def _difference(earlier: Job, job: Job) -> str:
    if earlier.parts != job.parts:
        return f"{earlier.parts} parts, not {job.parts}"
    for key in sorted(earlier.settings | job.settings):
        if earlier.settings.get(key) != job.settings.get(key):
            return f"{key} {earlier.settings.get(key)}, not {job.settings.get(key)}"
    return "other images or captions, or other boxes"


def find_identical(folder: Path, shards: Sequence[Shard]) -> tuple[int, list[IdenticalImages]]:
    """Count the images that have the bytes of another, and list the largest groups of them."""

    def column(shard: Shard, name: str) -> np.ndarray:
        with np.load(index_path(folder, shard.name)) as index:
            return index[name]

    digests = [column(shard, "digests") for shard in shards]
    values, counts = np.unique(np.concatenate(digests), return_counts=True)
    is_shared = (counts > 1) & (values != 0)  # 0 stands for unknown bytes
    values, counts = values[is_shared], counts[is_shared]
    groups = []
    for group in np.argsort(-counts, kind="stable")[:_GROUPS_LISTED]:
        examples: list[str] = []
        for shard, own in zip(shards, digests, strict=True):
            if len(examples) < _EXAMPLES_LISTED and values[group] in own:
                files, ids = (column(shard, name)[own == values[group]] for name in ("files", "ids"))
                examples += np.where(files == "", ids, files).tolist()
        groups.append(IdenticalImages(int(counts[group]), examples[:_EXAMPLES_LISTED]))
    return int(counts.sum()), groups
