"""Concurrent requests to HTTP and S3 through fsspec, with time-outs and retries.

The libraries' own messages quote URLs and keys, so none is passed on: a failure is told by its kind alone.
"""

import asyncio
import logging
import netrc
import os
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import fsspec.asyn  # type: ignore[import-untyped]
from aiohttp import ClientResponse
from fsspec.implementations.http import HTTPFileSystem  # type: ignore[import-untyped]
from yarl import URL

from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import reading
from pretrain.shards.storage.location import Url

log = logging.getLogger(__name__)

Request = Callable[..., Awaitable[Any]]

CONCURRENT_REQUESTS = 32
FIRST_TIMEOUT_SECONDS, LONGEST_TIMEOUT_SECONDS = 10.0, 60.0
"""Doubles after each time-out: a stall is soon given up, and a slow link still gets through."""
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.1, 10.0
PATIENCE_SECONDS = 240.0
FIRST_CONTACT_PATIENCE_SECONDS = 20.0
"""A host that has never answered is more likely mistyped than down."""

_TRANSIENT_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)}
_QUIET_ATTEMPTS = 4
_NOT_IN_A_URL = re.compile(r"[^!-~]|%(?![0-9a-fA-F]{2})")
_ERROR_CODE = re.compile(r"[A-Za-z][\w.]{,63}")
_ERROR_BODY_BYTES = 4096
_PARTS_IN_FLIGHT = 4
_SLOWEST_BYTES_PER_SECOND = 2**18

_hosts_heard: set[str] = set()
_not_before: dict[str, float] = {}


class TransientError(Exception):
    """A failure that may not happen again, with the seconds that the server asks to be left alone."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def fetch_all(
    request: Request, arguments: Sequence[tuple[Any, ...]], most_bytes: int = 0, patience: float | None = None
) -> list[Any]:
    """Call `request` with each of `arguments`, which start with a URL. None moves over `most_bytes`."""
    for scheme in {url.scheme for url, *_ in arguments}:
        # Made here, as it cannot be from inside fsspec's event loop.
        (_s3 if scheme == "s3" else _http)(os.getpid())
    fetch = _Fetch(request, most_bytes, patience or PATIENCE_SECONDS)
    return fsspec.asyn.sync(fsspec.asyn.get_loop(), fetch.all, arguments)


async def size_of(url: Url) -> int:
    if url.scheme == "s3":
        return (await _s3(os.getpid())._info(str(url)))["size"]
    try:
        async with _reply(url, "HEAD") as reply:
            if reply.content_length and reply.content_type != "text/html":
                return reply.content_length
    except (InputError, TransientError) as error:  # a URL may be signed for GET alone
        if isinstance(error, TransientError) and error.retry_after:
            raise
    async with _reply(url) as reply:
        if reply.content_length is None:
            raise InputError(f"{url}: the server does not tell its size")
        return reply.content_length


async def content_of(url: Url) -> bytes:
    if url.scheme == "s3":
        return await _s3(os.getpid())._cat_file(str(url))
    async with _reply(url) as reply:
        content = await reply.read()
    if content.lstrip().startswith(b"<"):
        raise InputError(f"{url}: the server sends a web page in its place, perhaps to sign in")
    return content


async def extent_of(url: Url, offset: int, length: int) -> bytes:
    if url.scheme == "s3":
        content = await _s3(os.getpid())._cat_file(str(url), start=offset, end=offset + length)
    else:
        async with _reply(url, Range=f"bytes={offset}-{offset + length - 1}") as reply:
            if reply.status != HTTPStatus.PARTIAL_CONTENT:  # its body would be a whole tar
                raise InputError(f"{url}: the server ignores range requests, which reading shards depends on")
            content = await reply.read()
    if len(content) != length:
        raise TransientError(f"a reply of {len(content)} bytes instead of {length}")
    return content


async def page_of_listing(url: Url, start: str, token: str) -> tuple[list[tuple[str, int, str]], str | None]:
    """List some files under `url`, with the token for more. s3fs's `find` takes errors for emptiness."""
    folder, more = f"{url.path}/"[1:], {"ContinuationToken": token} if token else {}
    page = await _s3(os.getpid())._call_s3("list_objects_v2", Bucket=url.host, Prefix=folder + start, **more)
    files = [
        (each["Key"].removeprefix(folder), each["Size"], each["ETag"]) for each in page.get("Contents", [])
    ]
    return [file for file in files if file[0][-1:] not in ("", "/")], page.get("NextContinuationToken")


async def put(url: Url, path: Path) -> None:
    await _s3(os.getpid())._put_file(str(path), str(url), max_concurrency=_PARTS_IN_FLIGHT)


async def delete(url: Url) -> None:
    await _s3(os.getpid())._rm_file(str(url))


class _Fetch:
    """Makes many requests of one kind, and repeats each until it succeeds or is hopeless."""

    def __init__(self, request: Request, most_bytes: int, patience: float) -> None:
        self._request, self._patience, self._warned = request, patience, False
        self._transfer_seconds = most_bytes // _SLOWEST_BYTES_PER_SECOND

    async def all(self, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        results: list[Any] = [None] * len(arguments)
        remaining = enumerate(arguments)

        async def work() -> None:
            for number, (url, *others) in remaining:
                results[number] = await self._with_retries(url, others)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(CONCURRENT_REQUESTS, len(arguments))):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return results

    async def _with_retries(self, url: Url, others: list[Any]) -> Any:
        start, timeout, wait = time.monotonic(), FIRST_TIMEOUT_SECONDS, FIRST_WAIT_SECONDS
        failures, was_refused = 0, False
        while True:
            while (pause := _not_before.get(url.host, 0) - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(timeout + self._transfer_seconds):
                    result = await self._request(url, *others)
                _hosts_heard.add(url.host)
                return result
            except TimeoutError:
                failure: Exception = TransientError("no reply in time")
                timeout = min(2 * timeout, LONGEST_TIMEOUT_SECONDS)
            except Exception as error:
                failure = _diagnosis(url, error)
            if isinstance(failure, TransientError):
                failures += 1
                self._check_deadline(url, failure, failures, start)
            elif was_refused:
                raise failure
            else:  # one cache or one node of a store may be out of step with the others
                was_refused = True
            await asyncio.sleep(random.SystemRandom().uniform(0, wait))  # so that ranks do not return at once
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)

    def _check_deadline(self, url: Url, failure: TransientError, failures: int, start: float) -> None:
        """Give up if patience has run out. Otherwise hold the host's requests for as long as it asks."""
        patience = self._patience if url.host in _hosts_heard else FIRST_CONTACT_PATIENCE_SECONDS
        patience = min(patience, self._patience)
        now = time.monotonic()
        if now - start > patience:
            raise CommandError(f"{url}: {failure}, still after {patience:.0f} s of trying")
        if failure.retry_after > patience:
            raise CommandError(
                f"{url}: {failure}; the server asks for a pause of {failure.retry_after:.0f} s"
            )
        _not_before[url.host] = max(_not_before.get(url.host, 0), now + failure.retry_after)
        if (failures >= _QUIET_ATTEMPTS or failure.retry_after > LONGEST_WAIT_SECONDS) and not self._warned:
            self._warned = True
            log.error("%s: %s; trying again", url, failure)  # the level at which every rank is heard


def _diagnosis(url: Url, error: Exception) -> Exception:
    """Classify a failure by all its causes: s3fs wraps even a 503 in a FileNotFoundError."""
    if isinstance(error, CommandError | TransientError):
        return error
    causes: list[BaseException] = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    for cause in causes:
        response = getattr(cause, "response", None)  # botocore's
        if isinstance(response, dict) and response.get("ResponseMetadata", {}).get("HTTPStatusCode"):
            reply, code = response["ResponseMetadata"], response.get("Error", {}).get("Code") or ""
            return _status_error(url, reply["HTTPStatusCode"], reply.get("HTTPHeaders", {}), code)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if kinds & {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}:
        return InputError(f"{url}: no AWS credentials; set them in the AWS_* variables or in ~/.aws")
    if "SSLCertVerificationError" in kinds:
        return InputError(f"{url}: the server's certificate is not trusted")
    if all(isinstance(cause, FileNotFoundError) for cause in causes):
        return InputError(f"{url}: no such file")
    wrapped = causes[1] if isinstance(error, FileNotFoundError) else error
    return TransientError(f"the connection failed ({type(wrapped).__name__})")


def _status_error(url: Url, status: int, headers: Mapping[str, str], code: str) -> Exception:
    """Classify a reply with an error status. `code` is S3's name for the error, if there is one."""
    _hosts_heard.add(url.host)
    code = code if _ERROR_CODE.fullmatch(code) else ""
    cause = f"HTTP status {status}" + (f", {code}" if code else "")
    if status in _TRANSIENT_STATUSES or code == "RequestTimeout":
        return TransientError(cause, _seconds(headers.get("retry-after", "")))
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return InputError(f"{url}: access is denied ({cause}); check the credentials")
    if status == HTTPStatus.NOT_FOUND:
        return InputError(f"{url}: no such file" + (f" ({code})" if code else ""))
    return InputError(f"{url}: {cause}")


def _seconds(retry_after: str) -> float:
    if date := parsedate_tz(retry_after):
        return max(0, mktime_tz(date) - time.time())
    return float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0


@cache
def _s3(process: int) -> Any:
    """This process's S3 client. A forked worker also keeps its parent's, whose sockets it must not close."""
    try:
        import s3fs  # type: ignore[import-untyped]
    except ImportError:
        raise InputError("s3:// URLs need the s3 extra: pip install '.[s3]' in the checkout") from None
    settings = {"max_pool_connections": CONCURRENT_REQUESTS, "retries": {"total_max_attempts": 1}}
    # With more concurrency it starts a file with a HEAD request, whose refusal has no error code.
    file_system = s3fs.S3FileSystem(
        config_kwargs=settings, max_concurrency=1, skip_instance_cache=True, use_listings_cache=False
    )
    file_system.retries = 1  # ours are the only ones
    return file_system


@asynccontextmanager
async def _reply(url: Url, method: str = "GET", **headers: str) -> AsyncIterator[ClientResponse]:
    login, proxy = _login_and_proxy(url.scheme, url.host)
    origin = URL(f"{url.scheme}://{url.login or login}@{url.host}")
    # A signature covers the very bytes, so only what cannot be sent is escaped, and nothing is unescaped.
    target = _NOT_IN_A_URL.sub(lambda found: quote(found[0]), url.path + (url.query and f"?{url.query}"))
    headers["Accept-Encoding"] = "identity"  # a server that compresses drops the range and the size
    session = await _http(os.getpid()).set_session()
    address = URL(f"{origin}{target}", encoded=True)
    async with session.request(method, address, headers=headers, proxy=proxy) as reply:
        if not reply.ok:
            code = re.search(rb"<Code>([\w.]+)</Code>", await _start_of_body(reply))
            raise _status_error(url, reply.status, reply.headers, code[1].decode() if code else "")
        yield reply


async def _start_of_body(reply: ClientResponse) -> bytes:
    try:
        return await reply.content.readexactly(_ERROR_BODY_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


@cache
def _login_and_proxy(scheme: str, host: str) -> tuple[str, str | None]:
    """Look up a host's login and proxy once. aiohttp would do so for every request, each time in a thread."""
    path = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    try:
        with reading(path):
            entry = path.exists() and netrc.netrc(path).authenticators(urlsplit(f"//{host}").hostname or "")
    except netrc.NetrcParseError as error:
        raise InputError(f"{path}: line {error.lineno} is malformed") from None
    login = f"{quote(entry[0], safe='')}:{quote(entry[2], safe='')}" if entry else ""
    return login, None if proxy_bypass(host) else getproxies().get(scheme)


@cache
def _http(process: int) -> HTTPFileSystem:
    """This process's HTTP client, which owns the connections."""
    return HTTPFileSystem(skip_instance_cache=True, client_kwargs={"requote_redirect_url": False})
