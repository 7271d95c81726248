"""The benchmarks' HTTP and S3 servers, and a proxy that puts faults between them and a client."""

import http.client
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from benchmarks.support.servers import (  # noqa: F401
    AWS_ENVIRONMENT,
    BUCKET,
    http_server,
    running,
    s3_client,
    s3_server,
)

PASSING_FAULTS = (503, "stall", "cut", "hang up", "flip")


def hurry():
    """Shorter waits, so that a test does not sit out each stall."""
    from pretrain.shards.storage import remote

    remote.FIRST_TIMEOUT_SECONDS, remote.FIRST_WAIT_SECONDS = 0.5, 0.01


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # connections stay open, as they would across a fork
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        fault = self.server.next_fault(self)
        if fault == "stall":
            self.rfile.read(1)  # until the reader gives up
        if fault in ("stall", "hang up"):
            self.close_connection = True
        elif isinstance(fault, int):
            self._reply(fault, {"Content-Length": 0}, b"")
        elif isinstance(fault, tuple):
            status, headers, body = fault
            self._reply(status, {"Content-Length": len(body), **headers}, body * (self.command == "GET"))
        else:
            self._forward(fault)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _forward(self, fault):
        headers = {
            name: value
            for name, value in self.headers.items()
            if name != "Expect" and (name, fault) != ("Range", "no range")
        }
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, self.body or None, headers)
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
        if fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        if fault == "flip" and body and not self.path.partition("?")[0].endswith(".json"):
            body = bytes([body[0] ^ 1]) + body[1:]
        self._reply(reply.status, {k: v for k, v in reply.getheaders() if k != "Connection"}, body)

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class FaultyProxy(ThreadingHTTPServer):
    """`plan(request)` names the fault for a request, if any: a status, a whole reply, or a name."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.plan, self.injected = upstream, lambda request: None, Counter()
        self.address = f"127.0.0.1:{self.server_port}"

    def next_fault(self, request):
        fault = self.plan(request)
        self.injected[fault[0] if isinstance(fault, tuple) else fault] += 1
        return fault

    def spoil_some(self, every):
        """Each passing fault in turn, but never twice for the same bytes: that would be damage."""
        lock, seen = threading.Lock(), set()

        def plan(request):
            key = request.command, request.path, request.headers["Range"]
            with lock:
                is_new = key not in seen
                seen.add(key)
                turn, rest = divmod(len(seen), every)
            return PASSING_FAULTS[turn % len(PASSING_FAULTS)] if is_new and not rest else None

        self.plan = plan


def faulty_proxy(upstream):
    return running(FaultyProxy(upstream))


@contextmanager
def proxied_s3(root):
    """Yields the proxy, which this process and its children then take for S3."""
    from pretrain.shards.storage import remote

    with pytest.MonkeyPatch.context() as patch:
        for name, value in AWS_ENVIRONMENT.items():
            patch.setenv(name, value)
        with s3_server(root) as port, faulty_proxy(port) as proxy:
            patch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
            remote._s3.cache_clear()
            yield proxy
