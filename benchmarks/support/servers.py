"""HTTP and S3 servers on loopback, which count what they serve."""

import logging
import mmap
import multiprocessing
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Any, TypeVar
from urllib.parse import unquote

Server = TypeVar("Server", bound=TCPServer)

BUCKET = "corpora"
AWS_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "no_proxy": "127.0.0.1",
}


class Served:
    """How many requests and bytes a server has answered. Forked processes share the counts."""

    def __init__(self) -> None:
        self._counts = multiprocessing.get_context("fork").Array("q", 2)

    def add(self, size: int) -> None:
        with self._counts.get_lock():
            self._counts[:] = self._counts[0] + 1, self._counts[1] + size

    def take(self) -> tuple[int, int]:
        """Return the counts since the last call."""
        with self._counts.get_lock():
            (requests, size), self._counts[:] = self._counts[:], (0, 0)
        return requests, size


@contextmanager
def running(server: Server) -> Iterator[Server]:
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def http_server(root: Path, delay: float = 0, served: Served | None = None) -> Iterator[int]:
    """Serve the files under `root`, each reply after `delay` seconds. Yields the port."""

    class Files(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            time.sleep(delay)
            path = root / unquote(self.path.partition("?")[0]).lstrip("/")
            if ".." in path.parts or not path.is_file():
                return self.send_error(404)
            size, part = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            start, stop = (int(part[1]), min(int(part[2] or size) + 1, size)) if part else (0, size)
            self.send_response(206 if part else 200)
            self.send_header("Content-Length", str(stop - start))
            self.end_headers()
            if served:
                served.add((stop - start) * (self.command == "GET"))
            if self.command == "GET" and stop > start:
                with path.open("rb") as file:
                    self.connection.sendfile(file, start, stop - start)
            return None

        do_HEAD = do_GET

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, *_: Any) -> None:  # type: ignore[override]
            pass

    with running(_Server(("127.0.0.1", 0), Files)) as server:
        yield server.server_port


def s3_client(port: int) -> Any:
    import boto3

    session = boto3.Session("dummy-key-id", "dummy-secret", region_name="us-east-1")
    return session.client("s3", endpoint_url=f"http://127.0.0.1:{port}")


def _mapped_value(key: Any) -> bytes | mmap.mmap:
    with key.lock:
        key._value_buffer.seek(0)
        if key.contentsize < 2**24:
            return key._value_buffer.read()
        return mmap.mmap(key._value_buffer.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def s3_server(root: Path, served: Served | None = None, delay: float = 0) -> Iterator[int]:
    """Run moto's server, with the files under `root` in `BUCKET`. Yields the port."""
    from moto.s3.models import FakeKey
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = create_backend_app("s3")
    if served:  # moto would copy a whole object, such as a tar of 150 MB, for every range of it
        FakeKey.value = property(_mapped_value, FakeKey.value.fset)  # type: ignore[assignment,attr-defined,method-assign]

    @application.after_request
    def count(reply: Any) -> Any:
        time.sleep(delay)
        if served:
            served.add(len(reply.data))
        return reply

    with running(make_server("127.0.0.1", 0, application, threaded=True)) as server:
        client = s3_client(server.server_port)
        client.create_bucket(Bucket=BUCKET)
        for path in filter(Path.is_file, root.rglob("[!.]*")):
            client.put_object(Bucket=BUCKET, Key=str(path.relative_to(root)), Body=path.read_bytes())
        yield server.server_port


@contextmanager
def in_a_process(server: Any) -> Iterator[int]:
    """Run one of these servers where it shares no interpreter with its clients. Yields its port."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def serve() -> None:
        ours.close()
        with server as port, suppress(EOFError):
            theirs.send(port)
            theirs.recv()
        os._exit(0)

    process = context.Process(target=serve)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
