"""Concurrent requests to HTTP and S3 through fsspec, with time-outs and retries.

The libraries' own messages quote URLs and keys, so none is passed on: a failure is told by its kind alone.
"""

import asyncio
import logging
import netrc
import os
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import fsspec.asyn  # type: ignore[import-untyped]
from fsspec.implementations.http import HTTPFileSystem  # type: ignore[import-untyped]

from pretrain.errors import CommandError, InputError
from pretrain.files import reading
from pretrain.shards.location import Url

log = logging.getLogger(__name__)

Result = TypeVar("Result")

CONCURRENT_REQUESTS = 32
FIRST_TIMEOUT_SECONDS, LONGEST_TIMEOUT_SECONDS = 10.0, 60.0
"""Doubles after each time-out: a stall is soon given up, and a slow link still gets through."""
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.1, 10.0
PATIENCE_SECONDS = 240.0
FIRST_CONTACT_PATIENCE_SECONDS = 20.0
"""A host that has never answered is more likely mistyped than down."""

_PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_QUIET_ATTEMPTS = 4

_hosts_heard: set[str] = set()


class _Passing(Exception):
    """A failure that may not happen again."""


def fetch_all(
    request: Callable[..., Awaitable[Result]], arguments: Sequence[tuple[Any, ...]]
) -> list[Result]:
    """Call `request` with each of `arguments`, which start with a URL."""
    for scheme in {url.scheme for url, *_ in arguments}:
        _file_system(scheme)  # made here, as it cannot be from inside fsspec's event loop
    return fsspec.asyn.sync(fsspec.asyn.get_loop(), _Fetch(request).all, arguments)


async def size_of(url: Url) -> int:
    address, options = _route_to(url)
    size = (await _file_system(url.scheme)._info(address, **options))["size"]
    if size is None:
        raise InputError(f"{url}: the server does not tell its size")
    return size


async def content_of(url: Url) -> bytes:
    address, options = _route_to(url)
    return await _file_system(url.scheme)._cat_file(address, **options)


async def extent_of(url: Url, offset: int, length: int) -> bytes:
    async def demand_range(response: aiohttp.ClientResponse) -> None:
        """Before the body is read, which would be a whole tar."""
        response.raise_for_status()
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            response.close()
            raise InputError(f"{url}: the server ignores range requests, which reading shards depends on")

    address, options = _route_to(url)
    if url.scheme != "s3":
        options["raise_for_status"] = demand_range
    content = await _file_system(url.scheme)._cat_file(address, start=offset, end=offset + length, **options)
    if len(content) != length:
        raise _Passing(f"a reply of {len(content)} bytes instead of {length}")
    return content


def _route_to(url: Url) -> tuple[str, dict[str, Any]]:
    if url.scheme == "s3":
        return str(url), {}
    login, proxy = _login_and_proxy(url.scheme, url.host)
    return replace(url, login=url.login or login).with_credentials(), {"proxy": proxy}


@cache
def _login_and_proxy(scheme: str, host: str) -> tuple[str, str | None]:
    """aiohttp can look these up itself, but does so for every request, each time in another thread."""
    path = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    try:
        with reading(path):
            entry = path.exists() and netrc.netrc(path).authenticators(urlsplit(f"//{host}").hostname or "")
    except netrc.NetrcParseError as error:
        raise InputError(f"{path}: line {error.lineno} is malformed") from None
    login = f"{quote(entry[0], safe='')}:{quote(entry[2], safe='')}" if entry else ""
    return login, None if proxy_bypass(host) else getproxies().get(scheme)


class _Fetch:
    def __init__(self, request: Callable[..., Awaitable[Any]]) -> None:
        self._request, self._warned = request, False

    async def all(self, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        results: list[Any] = [None] * len(arguments)
        remaining = enumerate(arguments)

        async def work() -> None:
            for number, (url, *others) in remaining:
                results[number] = await self._persist(url, others)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(CONCURRENT_REQUESTS, len(arguments))):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return results

    async def _persist(self, url: Url, others: list[Any]) -> Any:
        start, timeout, wait = time.monotonic(), FIRST_TIMEOUT_SECONDS, FIRST_WAIT_SECONDS
        failures = 0
        while True:
            try:
                async with asyncio.timeout(timeout):
                    result = await self._request(url, *others)
                _hosts_heard.add(url.host)
                return result
            except TimeoutError:
                failure: Exception = _Passing("no reply in time")
                timeout = min(2 * timeout, LONGEST_TIMEOUT_SECONDS)
            except Exception as error:
                failure = error if isinstance(error, CommandError | _Passing) else _diagnosis(url, error)
            if not isinstance(failure, _Passing):
                raise failure
            patience = PATIENCE_SECONDS if url.host in _hosts_heard else FIRST_CONTACT_PATIENCE_SECONDS
            if time.monotonic() - start > patience:
                raise CommandError(f"{url}: {failure}, still after {patience:.0f} s of trying")
            failures += 1
            if failures >= _QUIET_ATTEMPTS and not self._warned:
                self._warned = True
                log.error("%s: %s; trying again", url, failure)  # the level at which every rank is heard
            await asyncio.sleep(random.SystemRandom().uniform(0, wait))  # so that ranks do not return at once
            wait = min(2 * wait, LONGEST_WAIT_SECONDS)


def _diagnosis(url: Url, error: BaseException) -> Exception:
    """fsspec and s3fs wrap what happened, even a 503 in a FileNotFoundError, so the causes are searched."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if status := next(filter(None, map(_status_of, causes)), None):
        _hosts_heard.add(url.host)
        told = f"HTTP status {status}"
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _PASSING_STATUSES:
            return _Passing(told)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return InputError(f"{url}: access is denied ({told}); check the credentials")
        return InputError(f"{url}: no such file" if status == HTTPStatus.NOT_FOUND else f"{url}: {told}")
    if kinds & {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}:
        return InputError(f"{url}: no AWS credentials; set them in the AWS_* variables or in ~/.aws")
    if "SSLCertVerificationError" in kinds:
        return InputError(f"{url}: the server's certificate is not trusted")
    if all(isinstance(cause, FileNotFoundError) for cause in causes):
        return InputError(f"{url}: no such file")
    wrapped = causes[1] if isinstance(error, FileNotFoundError) else error
    return _Passing(f"the connection failed ({type(wrapped).__name__})")


def _status_of(error: BaseException) -> int | None:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status
    response = getattr(error, "response", None)  # botocore's
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None


def _file_system(scheme: str) -> Any:
    return _file_system_of_process(scheme == "s3", os.getpid())


@cache
def _file_system_of_process(is_s3: bool, process: int) -> Any:
    """A forked worker needs its own, and must keep its parent's: freeing that would close shared sockets."""
    if not is_s3:
        return HTTPFileSystem(skip_instance_cache=True)
    try:
        import s3fs  # type: ignore[import-untyped]
    except ImportError:
        raise InputError("s3:// shards need the s3 extra: pip install '.[s3]' in the checkout") from None
    settings = {"max_pool_connections": CONCURRENT_REQUESTS, "retries": {"total_max_attempts": 1}}
    file_system = s3fs.S3FileSystem(config_kwargs=settings, skip_instance_cache=True)
    file_system.retries = 1  # ours are the only ones
    return file_system
