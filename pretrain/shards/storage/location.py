"""Where a shard set is: a folder, or a URL whose credentials never show."""

import argparse
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import quote, urlsplit

from pydantic import PlainSerializer, PlainValidator

from pretrain.common.errors import InputError

SCHEMES = ("http", "https", "s3")

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]*)://")


@dataclass(frozen=True)
class Url:
    """A remote folder or file. It prints without its login and its query, which may be a token."""

    scheme: str
    host: str
    path: str
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def with_secrets(self) -> str:
        """Spell the whole URL, for `location` to read again. It is never to be shown or stored."""
        login, query = self.login and f"{self.login}@", self.query and f"?{self.query}"
        return f"{self.scheme}://{login}{self.host}{self.path}{query}"

    def __truediv__(self, name: str | Path) -> Self:
        return replace(self, path=f"{self.path}/{name if self.scheme == 's3' else quote(str(name))}")


Location = Path | Url


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def location(given: str | Location) -> Location:
    """Parse a path or a URL. No error quotes it: in one that is malformed, any part may be a password."""
    if not isinstance(given, str):
        return given
    if not (match := _SCHEME.match(given)):
        return Path(given)
    scheme = match[1].lower()
    if scheme not in SCHEMES:
        raise InputError(f"{scheme}://...: expected a folder, or a URL of {', '.join(SCHEMES)}")
    if scheme == "s3":
        bucket, _, prefix = given[match.end() :].partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket) or "?" in prefix:
            raise InputError(
                "s3://...: expected s3://BUCKET/FOLDER; credentials belong in the AWS_* variables or ~/.aws"
            )
        return Url(scheme, bucket, f"/{prefix}".rstrip("/"))
    try:
        parts = urlsplit(given)
        well_formed = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.fragment
    except ValueError:
        well_formed = False
    if not well_formed:
        raise InputError(
            f"{scheme}://...: expected {scheme}://[USER:PASSWORD@]HOST[:PORT]/FOLDER[?TOKEN],"
            " with any other / ? # @ percent-encoded"
        )
    login, _, host = parts.netloc.rpartition("@")
    return Url(scheme, host, parts.path.rstrip("/"), login, parts.query)


def location_argument(given: str | Location) -> Location:
    """Parse a flag's path or URL. A parser would quote the argument after any other kind of error."""
    try:
        return location(given)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def bucket_url(given: object, setting: str = "") -> Url:
    """Parse a URL that is to be written, or refuse it."""
    if not isinstance(url := location(given) if isinstance(given, str) else given, Url) or url.scheme != "s3":
        raise InputError(
            f"{setting and f'{setting}: '}expected s3://BUCKET/FOLDER; no other URL can be written"
        )
    return url


def _absolute(given: object) -> Location:
    if not isinstance(given, str | int | Location):
        raise ValueError("expected a folder or a URL")
    place = location(str(given) if isinstance(given, int) else given)
    return Path(os.path.abspath(place)) if isinstance(place, Path) else place  # noqa: PTH100


_AS_TEXT = PlainSerializer(str, return_type=str)
RecipeLocation = Annotated[Location, PlainValidator(_absolute), _AS_TEXT]
RecipeBucket = Annotated[Url, PlainValidator(lambda given: bucket_url(given)), _AS_TEXT]
