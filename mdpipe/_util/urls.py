"""Telling a URL from a path, and keeping its secrets out of whatever is shown or saved."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

MASK = "***"
_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")
# A password may hold a slash, as AWS's keys do. A user alone is a token on the web, and a container on Azure.
_USER = re.compile(
    r"(?:(?<=http://)|(?<=https://))([^/?#]+)@|(?<=://)([^/:@\[]*:(?!\d+(?:/|$))[^@]*(?:@[^/@]*)*)@", re.I
)
_QUERY = re.compile(r"\?([^/?]*=.*)", re.S)  # Elsewhere than on the web, a question mark may be a pattern.
_WEB_QUERY = re.compile(r"\?(.*)", re.S)
_SHORTEST_SECRET = 4
_ROWS = ("data", "source")  # arguments that are the data itself, and are never shown


def is_url(value: Any) -> bool:
    return isinstance(value, str) and _URL.match(value) is not None


def parted(url: str) -> tuple[str, str, str]:
    """The URL without its user, password and query; `user:password`; and the query."""
    user = ""
    if found := _USER.search(url):
        url, user = url[: found.start()] + url[found.end() :], found[1] or found[2]
    found = (_WEB_QUERY if re.search(r"(?i)https?://", url) else _QUERY).search(url)
    return (url[: found.start()], user, found[1]) if found else (url, user, "")


def shown(value: Any) -> Any:
    """A URL, or each of a list, with a mask for its user, password and query. Anything else as it is."""
    if type(value) in (list, tuple):
        return type(value)(map(shown, value)) if any(map(is_url, value)) else value
    if not is_url(value):
        return value
    if len(links := re.split(r"::(?=\w+://)", value)) > 1:
        return "::".join(map(shown, links))
    url, user, query = parted(value)
    return (url.replace("://", f"://{MASK}@", 1) if user else url) + (f"?{MASK}" if query else "")


def without_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A source's arguments, as they may be shown or saved."""
    safe = {name: value if name in _ROWS else shown(value) for name, value in arguments.items()}
    return safe | ({"storage_options": MASK} if safe.get("storage_options") else {})


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # "Bearer TOKEN"
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """A client's message without the secrets of this URL, the values of its options, or any other query."""
    secrets = set(_texts(options))
    for link in re.split(r"::(?=\w+://)", url):
        _, user, query = parted(link)
        secrets |= {user, query, *user.split(":", 1), *(each.partition("=")[2] for each in query.split("&"))}
    secrets |= {form for each in secrets for form in (unquote(each), repr(each)[1:-1])}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return re.sub(r"\?[^\s'\"=]*=[^\s'\"]*", f"?{MASK}", text)
