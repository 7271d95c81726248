"""Single HTTP requests for a file's size, its content or a range of it. `remote` repeats those that fail."""

import netrc
import os
import re
import time
from asyncio import IncompleteReadError
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from aiohttp import ClientResponse
from fsspec.implementations.http import HTTPFileSystem  # type: ignore[import-untyped]
from yarl import URL

from pretrain.common.errors import InputError
from pretrain.common.files import reading
from pretrain.shards.storage.location import Url

_NOT_IN_A_URL = re.compile(r"[^!-~]|%(?![0-9a-fA-F]{2})")
_ERROR_BODY_BYTES = 4096


class Refusal(Exception):
    """An error status, with S3's code for it and the seconds that the server asks to be left alone."""

    def __init__(self, status: int, headers: Mapping[str, str], code: str | None) -> None:
        self.status, self.retry_after = status, _seconds(headers.get("retry-after", ""))
        self.code = code if code and re.fullmatch(r"[A-Za-z][\w.]{,63}", code) else ""
        super().__init__(f"HTTP status {status}" + (f", {self.code}" if self.code else ""))


def _seconds(retry_after: str) -> float:
    if date := parsedate_tz(retry_after):
        return max(0, mktime_tz(date) - time.time())
    return float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0


async def size_of(url: Url) -> int:
    try:
        async with _reply(url, "HEAD") as reply:
            if reply.content_length and reply.content_type != "text/html":
                return reply.content_length
    except Refusal as refusal:  # a URL may be signed for GET alone
        if refusal.retry_after:
            raise
    async with _reply(url) as reply:
        if reply.content_length is None:
            raise InputError(f"{url}: the server does not tell its size")
        return reply.content_length


async def content_of(url: Url) -> bytes:
    async with _reply(url) as reply:
        content = await reply.read()
    if content.lstrip().startswith(b"<"):
        raise InputError(f"{url}: the server sends a web page in its place, perhaps to sign in")
    return content


async def extent_of(url: Url, offset: int, length: int) -> bytes:
    async with _reply(url, Range=f"bytes={offset}-{offset + length - 1}") as reply:
        if reply.status != HTTPStatus.PARTIAL_CONTENT:  # its body would be a whole tar
            raise InputError(f"{url}: the server ignores range requests, which reading shards depends on")
        return await reply.read()


@asynccontextmanager
async def _reply(url: Url, method: str = "GET", **headers: str) -> AsyncIterator[ClientResponse]:
    login, proxy = _login_and_proxy(url.scheme, url.host)
    origin = URL(f"{url.scheme}://{url.login or login}@{url.host}")
    # A signature covers the very bytes, so only what cannot be sent is escaped, and nothing is unescaped.
    target = _NOT_IN_A_URL.sub(lambda found: quote(found[0]), url.path + (url.query and f"?{url.query}"))
    headers["Accept-Encoding"] = "identity"  # a server that compresses drops the range and the size
    session = await file_system(os.getpid()).set_session()
    address = URL(f"{origin}{target}", encoded=True)
    async with session.request(method, address, headers=headers, proxy=proxy) as reply:
        if not reply.ok:
            code = re.search(rb"<Code>([\w.]+)</Code>", await _start_of_body(reply))
            raise Refusal(reply.status, reply.headers, code[1].decode() if code else None)
        yield reply


async def _start_of_body(reply: ClientResponse) -> bytes:
    try:
        return await reply.content.readexactly(_ERROR_BODY_BYTES)
    except IncompleteReadError as short:
        return short.partial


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


@cache
def file_system(process: int) -> HTTPFileSystem:
    """It owns the connections, of which each process needs its own."""
    return HTTPFileSystem(skip_instance_cache=True, client_kwargs={"requote_redirect_url": False})
