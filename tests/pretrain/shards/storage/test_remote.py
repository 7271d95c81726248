"""Shards behind real HTTP and S3 servers."""

import base64
import json
import shutil
import sys
import threading
import time
from email.utils import formatdate
from typing import NamedTuple

import numpy as np
import pytest

from pretrain.common.errors import CommandError, InputError
from pretrain.recipes.schema import ShardsConfig
from pretrain.shards.reader import Shards
from pretrain.shards.storage import remote
from pretrain.shards.storage.location import location
from tests import servers
from tests.support import damage_image, losses_of, metrics_of, run_forked

LOGIN = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
SECRETS = ("hunter2", "t0ken", "dummy-secret", "dummy-key-id")


class Store(NamedTuple):
    proxy: servers.FaultyProxy
    root: str
    query: str = ""

    def url(self, name="whole"):
        return f"{self.root}/{name}{self.query}"


@pytest.fixture(scope="module")
def sets(shards, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for name in ("whole", "flipped", "cut", "missing", "a b#c"):
        shutil.copytree(shards.folders[0], root / name)
    damage_image(root / "flipped", 9)
    tar = root / "cut" / "shard-00001.tar"
    tar.write_bytes(tar.read_bytes()[:1024])
    (root / "missing" / "shard-00001.tar").unlink()
    return root


@pytest.fixture(scope="module")
def stores(sets):
    with servers.http_server(sets) as up, servers.faulty_proxy(up) as http, servers.proxied_s3(sets) as s3:
        yield {
            "http": Store(http, f"http://me:hunter2@{http.address}", "?sig=t0ken"),
            "s3": Store(s3, f"s3://{servers.BUCKET}"),
        }


@pytest.fixture(params=["http", "s3"])
def store(request, stores, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.01)
    store = stores[request.param]
    remote._login_and_proxy.cache_clear()
    yield store
    store.proxy.plan = lambda request: None
    store.proxy.injected.clear()


only_http = pytest.mark.parametrize("store", ["http"], indirect=True)
only_s3 = pytest.mark.parametrize("store", ["s3"], indirect=True)


def assert_no_secret(text):
    assert [secret for secret in SECRETS if secret in text] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "cached"), [("http", False), ("s3", False), ("http", True)], indirect=["store"]
)
def test_the_curve_is_the_local_one_through_faults(store, cached, recipe, pretrained, tmp_path):
    store.proxy.spoil_some(every=4)
    flags = [
        "--recipe",
        recipe,
        "--data.shards",
        store.url(),
        "--train.workers",
        2,
        "--out",
        tmp_path / "run",
    ]
    done = run_forked("train", *flags, "--data.cache", tmp_path if cached else "none", prepare=servers.hurry)
    assert done.status == 0, done.err
    assert losses_of(tmp_path / "run") == pytest.approx(losses_of(pretrained), abs=1e-5)
    assert all(store.proxy.injected[fault] for fault in servers.PASSING_FAULTS)
    logged = [record for record in metrics_of(tmp_path / "run") if "fetched_bytes" in record]
    assert logged[0]["fetched_bytes"] > 0
    assert any(record.get("cache_hit_rate") for record in logged) == cached
    written = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert_no_secret("".join([done.out, done.err, *written]))
    assert str(location(store.url())) in (tmp_path / "run/config.yaml").read_text()


def test_the_reads_of_a_batch_are_in_flight_together(store, shards):
    remote_shards, images = Shards([store.url()]), range(12)
    remote_shards.regions_of(images)
    together = threading.Barrier(len(images), timeout=60)

    def hold_until_all_are_here(request):
        together.wait()

    store.proxy.plan = hold_until_all_are_here
    for theirs, ours in zip(remote_shards.regions_of(images), shards.regions_of(images), strict=True):
        np.testing.assert_equal(vars(theirs), vars(ours))
    assert not together.broken and remote_shards.fingerprint == shards.fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("flipped", "shard-00001.tar: image 9 is damaged"),
        ("cut", "shard-00001.tar: has 1024 bytes"),
        ("missing", "shard-00001.tar: no such file"),
        ("nowhere", "manifest.json: no such file"),
    ],
)
def test_damage_is_named_without_the_credentials(store, vil_pretrain, name, message):
    for flags in ([], ["--verify"]):
        done = vil_pretrain("inspect", store.url(name), *flags)
        done.refused(f"{location(store.url(name))}/{message}")
        assert_no_secret(done.err)


@pytest.mark.slow
@only_http
def test_the_server_gets_the_credentials(store, vil_pretrain, pretrained, shards):
    store.proxy.plan = lambda request: (
        None if request.headers["Authorization"] == LOGIN and request.path.endswith("?sig=t0ken") else 401
    )
    evaluate = ["evaluate", pretrained / "model", "--json", "--shards"]
    assert json.loads(vil_pretrain(*evaluate, store.url()).out) == json.loads(
        vil_pretrain(*evaluate, shards).out
    )
    vil_pretrain(*evaluate, store.url().replace("hunter2", "wrong")).refused("access is denied")


@only_http
def test_a_login_may_come_from_netrc(store, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    store.proxy.plan = lambda request: None if request.headers["Authorization"] == LOGIN else 401
    assert Shards([str(location(store.url()))]).graph(0)["text"]


@only_http
def test_the_environment_may_name_a_proxy(store, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{store.proxy.address}")
    monkeypatch.setenv("no_proxy", "")
    store.proxy.plan = lambda request: 418 if request.path.startswith("http://127.0.0.1") else None
    with pytest.raises(InputError, match="HTTP status 418"):
        Shards([store.url()])


@only_http
def test_the_ranks_divide_the_search_for_missing_shards(store, tmp_path, monkeypatch):
    data = ShardsConfig(shards=[location(store.url("missing"))])
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("RANK", "0")
    assert data.open(tmp_path).image_count == 20
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(InputError, match=r"shard-00001\.tar: no such file"):
        data.open(tmp_path)


def test_a_refusal_is_believed_the_second_time(store):
    store.proxy.plan = lambda request: 403
    with pytest.raises(InputError, match=r"manifest\.json: access is denied") as raised:
        Shards([store.url()])
    assert store.proxy.injected[403] == 2
    assert_no_secret(str(raised.value))


def test_an_outage_ends_with_status_1_and_is_never_taken_for_damage(store, monkeypatch):
    remote_shards = Shards([store.url()])
    remote_shards.regions(0)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.3)
    store.proxy.plan = lambda request: 503
    with pytest.raises(CommandError, match=r"shard-00000\.tar: HTTP status 503, still after") as raised:
        remote_shards.regions_or_none([0, 1])
    assert raised.value.exit_status == 1
    assert_no_secret(str(raised.value))


def test_a_host_that_never_answers_is_given_up_sooner(store, monkeypatch):
    monkeypatch.setattr(remote, "_hosts_heard", set())
    monkeypatch.setattr(remote, "FIRST_CONTACT_PATIENCE_SECONDS", 0)
    store.proxy.plan = lambda request: "hang up"
    with pytest.raises(CommandError, match=r"manifest\.json: the connection failed .*after 0 s"):
        Shards([store.url()])


def test_a_busy_server_is_not_taken_for_a_missing_shard(store):
    busy = iter([503] * 40)
    store.proxy.plan = lambda request: next(busy, None) if ".json" not in request.path else None
    assert Shards([store.url()]).image_count == 20
    assert store.proxy.injected[503] > 6


@only_http
def test_a_server_without_range_requests_is_refused(store):
    store.proxy.plan = lambda request: "no range"
    with pytest.raises(InputError, match="ignores range requests"):
        Shards([store.url()]).regions(0)


@only_http
def test_no_request_asks_for_compression(store, shards):
    store.proxy.plan = lambda request: None if request.headers["Accept-Encoding"] == "identity" else 406
    assert Shards([store.url()]).graph(0) == shards.graph(0)


@only_http
def test_a_signed_url_is_sent_byte_for_byte_also_after_a_redirect(store, shards):
    ours, theirs = "sig=a%2Fb%2a%27%7E+%2B", "signed=key%2F2026%2A%27%3d"

    def plan(request):
        path, _, query = request.path.partition("?")
        return {ours: (302, {"Location": f"{path}?{theirs}"}, b""), theirs: None}.get(query, 403)

    store.proxy.plan = plan
    assert Shards([f"{store.root}/whole?{ours}"]).graph(0) == shards.graph(0)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_host_is_left_alone_for_its_retry_after(store, method):
    shard, times = location(store.url()) / "shard-00000.tar", []

    def plan(request):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}, b"") if len(times) == 1 else None

    store.proxy.plan = plan
    remote.fetch_all(remote.size_of if method == "HEAD" else remote.content_of, [(shard,)])
    assert len(times) == 2 and times[1] - times[0] >= 1


@only_http
def test_a_retry_after_beyond_our_patience_is_told_at_once(store):
    store.proxy.plan = lambda request: (
        503,
        {"Retry-After": formatdate(time.time() + 3600, usegmt=True)},
        b"",
    )
    with pytest.raises(CommandError, match=r"HTTP status 503; the server asks for a pause of (359.|3600) s"):
        Shards([store.url()])


@pytest.mark.slow
@only_http
@pytest.mark.parametrize("stray", ["no range", 403, 404, (200, {"Content-Type": "text/html"}, b"<html>")])
def test_one_stray_reply_to_any_request_is_tried_again(store, shards, stray):
    Shards([store.url()]).graph(0)
    for place in range(store.proxy.injected[None]):
        faults = iter([None] * place + [stray])
        store.proxy.plan = lambda request, faults=faults: next(faults, None)
        assert Shards([store.url()]).graph(0) == shards.graph(0)


def test_the_error_code_of_s3_is_shown_without_its_message(store):
    body = b"<Error><Code>ExpiredToken</Code><Message>t0ken has expired</Message></Error>"
    store.proxy.plan = lambda request: (400, {}, body)
    with pytest.raises(InputError, match=r"manifest\.json: HTTP status 400, ExpiredToken$"):
        Shards([store.url()])


def test_a_folder_may_have_any_name(store):
    name = "a b#c" if store.root.startswith("s3") else "a%20b%23c"
    assert Shards([store.url(f"{name}/")]).graph(0)["text"]


@only_s3
def test_the_missing_extra_is_named(store, monkeypatch):
    remote._s3.cache_clear()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(InputError, match=r"\[s3\]"):
        Shards([store.url()])


@pytest.mark.parametrize(
    "url",
    [
        "https://me:hunter2/x@127.0.0.1/cc",
        "https://me:123/hunter2@127.0.0.1/cc",
        "https://me:123#hunter2@127.0.0.1/cc",
        "https://me:hunter2@[127.0.0.1/cc",
        "s3://dummy-key-id:dummy-secret@bucket/cc",
        "ftp://me:hunter2@127.0.0.1/cc",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(vil_pretrain, recipe, tmp_path, url):
    for arguments in (
        ["inspect", url],
        ["train", "--recipe", recipe, "--out", tmp_path, "--data.shards", url],
    ):
        done = vil_pretrain(*arguments)
        done.refused("://...")
        assert_no_secret(done.err)
