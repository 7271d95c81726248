"""Real HTTP and S3 servers on loopback, and a proxy that puts faults between them and a reader."""

import http.client
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from werkzeug import Request
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.utils import send_from_directory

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
PASSING_FAULTS = (503, "stall", "cut", "hang up", "flip")


def hurry():
    """Shorter waits, so that a test does not sit out each stall."""
    from pretrain.shards.storage import remote

    remote.FIRST_TIMEOUT_SECONDS, remote.FIRST_WAIT_SECONDS = 0.5, 0.01


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def _running(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def _wsgi_server(application):
    with _running(make_server("127.0.0.1", 0, application, threaded=True, request_handler=_Quiet)) as server:
        yield server.server_port


def http_server(root):
    """Yields its port."""
    return _wsgi_server(
        Request.application(lambda request: send_from_directory(root, request.path[1:], request.environ))
    )


@contextmanager
def s3_server(root):
    """Moto's, with the files under `root` in `BUCKET`. Yields its port."""
    import boto3
    from moto.server import create_backend_app

    with _wsgi_server(create_backend_app("s3")) as port:
        session = boto3.Session("dummy-key-id", "dummy-secret", region_name="us-east-1")
        client = session.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        client.create_bucket(Bucket=BUCKET)
        for path in filter(lambda path: path.is_file(), root.rglob("[!.]*")):
            client.put_object(Bucket=BUCKET, Key=str(path.relative_to(root)), Body=path.read_bytes())
        yield port


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # connections stay open, as they would across a fork
    disable_nagle_algorithm = True

    def do_GET(self):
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

    do_HEAD = do_GET

    def _forward(self, fault):
        headers = {
            name: value for name, value in self.headers.items() if (name, fault) != ("Range", "no range")
        }
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, headers=headers)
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
    return _running(FaultyProxy(upstream))
