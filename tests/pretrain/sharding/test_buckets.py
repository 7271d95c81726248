"""`shard` from URLs and into moto's S3. Each result is held to that of the same job on local files."""

import json
import uuid

import pyarrow
import pyarrow.parquet
import pytest

from pretrain.sharding import images
from pretrain.shards.storage import remote
from pretrain.shards.storage.bucket import Bucket
from pretrain.shards.storage.location import bucket_url
from tests import servers
from tests.pretrain.sharding.inputs import GRID, file_bytes, jpeg, row, write_tar

IMAGES = 12


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    (root / "tars").mkdir()
    captions = {f"{n}.jpg": f"a dog number {n}" for n in range(IMAGES)}
    jpegs = {name: jpeg((40 + n, 40)) for n, name in enumerate(captions)}
    for tar in range(3):
        own = list(captions)[tar::3]
        files = {name: jpegs[name] for name in own} | {name[:-3] + "txt": captions[name] for name in own}
        write_tar(root / f"tars/{tar}.tar", files)
    (root / "tars/0_stats.json").write_text('{"count": 5, "successes": 4}')
    columns = {
        "image": [{"bytes": jpegs[name], "path": name} for name in jpegs],
        "caption": [*captions.values()],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), root / "all.parquet")
    (root / "captions.csv").write_text("image,caption\n" + "".join(f"{a},{b}\n" for a, b in captions.items()))
    (root / "features.tsv").write_text("".join(row(name[:-4]).rstrip("\n") + "\n" for name in captions))
    (root / "bad.csv").write_text("width,height\n1,2\n")
    return root


@pytest.fixture(scope="module")
def s3(inputs):
    with servers.proxied_s3(inputs) as proxy:
        yield proxy


@pytest.fixture
def out(s3, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.01)
    yield Bucket(bucket_url(f"s3://{servers.BUCKET}/{uuid.uuid4().hex}/set"))
    s3.plan = lambda request: None
    assert list(tmp_path.glob("tmp/scenevil*")) == list(tmp_path.glob("tmp/*/s3")) == []


@pytest.fixture
def shard(vil_pretrain):
    def run(flags, root, out, *more):
        extractor = [] if "--features" in flags else GRID
        words = [word if word.startswith("--") else f"{root}/{word}" for word in flags.split()]
        sizes = ["--images_per_shard", 3, "--workers", 1, "--max_damaged", 0.2]
        return vil_pretrain("shard", *words, *sizes, *extractor, "--out", out, "--json", *more)

    return run


BUCKET = f"s3://{servers.BUCKET}"


def visible(bucket):
    names = [name for name in bucket.files() if not name.startswith(".")]
    return dict(zip(names, bucket.read(names), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--webdataset tars",
        "--webdataset tars/*.tar --captions captions.csv",
        "--parquet all.parquet",
        "--features features.tsv --captions captions.csv",
    ],
)
def test_a_bucket_gives_and_gets_the_bytes_of_a_folder(shard, inputs, out, tmp_path, flags):
    more = ["--features_name", "mine", "--max_identical", IMAGES] * ("--features" in flags)
    local, stored = shard(flags, inputs, tmp_path / "set", *more), shard(flags, BUCKET, out, *more)
    assert (local.status, stored.status) == (0, 0), local.err + stored.err
    assert json.loads(stored.out)["images"] == IMAGES and stored.out == local.out
    assert visible(out) == file_bytes(tmp_path / "set") and out.files(".") == {}


def test_placeholders_are_found_in_remote_tars_too(shard, out, tmp_path):
    files = {f"{n}.jpg": jpeg((40 + n * (n < 2), 50 - (n < 2))) for n in range(6)}
    source = Bucket(bucket_url(f"{out}-source"))
    source.upload({"0.tar": write_tar(tmp_path / "0.tar", files)})
    done = shard("--webdataset 0.tar", source, out, "--max_identical", 3)
    assert json.loads(done.out)["skipped"] == {"placeholder_images": 4}


def test_tars_on_a_web_server_leave_no_token(vil_pretrain, inputs, out, tmp_path):
    with servers.http_server(inputs) as port:
        url = f"http://me:hunter2@127.0.0.1:{port}/tars/{{0..2}}.tar?t0ken"
        done = vil_pretrain(
            "shard", "--webdataset", url, *GRID, "--max_damaged", 0.2, "--workers", 1, "--out", out
        )
    assert done.status == 0, done.err
    everything = done.err.encode() + b"".join(visible(out).values())
    assert b"hunter2" not in everything and b"t0ken" not in everything


def test_parts_without_a_common_disk_share_the_scan_and_the_last_merges(
    shard, inputs, out, tmp_path, monkeypatch
):
    for part in ("2/2", "1/2"):
        shard("--webdataset tars", inputs, tmp_path / "set", "--part", part)
    first = shard("--webdataset tars", BUCKET, out, "--part", "2/2")
    assert json.loads(first.out)["missing_parts"] == [1] and "manifest.json" not in out.files()
    monkeypatch.setattr(images, "_scan_tar", None.__class__)  # a call would fail
    shard("--webdataset tars", BUCKET, out, "--part", "1/3").refused(f"{out}: holds a job", "2 parts, not 3")
    assert shard("--webdataset tars", BUCKET, out, "--part", "1/2").status == 0
    assert visible(out) == file_bytes(tmp_path / "set")


def test_a_job_resumes_after_the_shards_that_were_uploaded_whole(shard, inputs, s3, out, tmp_path):
    s3.plan = lambda request: (
        403 if request.command == "PUT" and "shard-00002.index" in request.path else None
    )
    shard("--webdataset tars", BUCKET, out).refused("shard-00002.index.npz: access is denied")
    assert "manifest.json" not in out.files()
    s3.plan = lambda request: None
    out.upload({"shard-00001.tar": inputs / "captions.csv"})
    assert "resuming: 1 of 4 shards" in shard("--webdataset tars", BUCKET, out).err
    shard("--webdataset tars", inputs, tmp_path / "set")
    assert visible(out) == file_bytes(tmp_path / "set")
    assert f"{out}: is finished already" in shard("--webdataset tars", BUCKET, out).err


def test_an_image_that_is_denied_is_not_counted_as_damage(shard, s3, out):
    def deny_images(request):
        return (
            403 if "/tars/" in request.path and not request.headers.get("Range", "=0-").count("=0-") else None
        )

    s3.plan = deny_images
    done = shard("--webdataset tars", BUCKET, out)
    assert done.status == 1 and "access is denied" in done.err and visible(out) == {}


def test_bad_input_is_named_by_its_url(shard, out, inputs):
    shard("--webdataset none/*.tar", BUCKET, out).refused(f"{BUCKET}/none/*.tar: no such file")
    shard("--webdataset tars --captions bad.csv", BUCKET, out).refused(f"{BUCKET}/bad.csv")
    shard("--images tars", BUCKET, out).refused("--images: must be a local path")
    shard("--webdataset tars", BUCKET, "https://127.0.0.1/set").refused("--out: expected s3://")
    out.upload({"notes/a.csv": inputs / "bad.csv"})
    shard("--webdataset tars", BUCKET, out).refused(f"{out}: is not empty (it holds notes)")


@pytest.mark.parametrize("flag", ["--captions", "--webdataset"])
def test_urls_that_differ_only_in_their_query_are_not_taken_for_one(vil_pretrain, tmp_path, flag):
    (tmp_path / "part.tar").write_text("image,caption\n")
    with servers.http_server(tmp_path) as port:
        urls = [f"http://127.0.0.1:{port}/part.tar?id=t0ken{number}" for number in range(2)]
        images = ["--images", tmp_path] if flag == "--captions" else []
        done = vil_pretrain("shard", flag, *urls, *images, "--out", tmp_path / "out")
    assert done.status == 2 and "two queries" in done.err and "t0ken" not in done.err
