"""Web servers, through urllib3. A folder is what its index page links to."""

from __future__ import annotations

import contextlib
import hashlib
import html
import logging
import os
import re
import ssl
import threading
import urllib.request
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3

from mdpipe._readers.remote import spool, store
from mdpipe._readers.remote.store import Failed, Fault, Listing, Stat, Store, fault_of_status, per_process
from mdpipe._util.urls import parted

_OPTIONS = ("headers", "ca_certs")
_HEAD_BYTES = 2**20  # From a server with no ranges, this much of an object is read without keeping the rest.
_MAX_DEPTH = 32
_MAX_PAGE_BYTES = 2**28
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.I)
_SIGNED = re.compile(r"(?:^|&)(?:x-amz-signature|x-goog-signature|signature|sig)=", re.I)
_asking = threading.local()


def _without_secrets(record: logging.LogRecord) -> bool:
    """urllib3 logs each URL whole. Records of other requests than ours are left alone."""
    if (asker := getattr(_asking, "store", None)) is not None:
        record.msg, record.args = asker.safe(record.getMessage()), ()
    return True


for _name in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_without_secrets)


def _basic(user: str, kind: str = "basic_auth") -> dict[str, str]:
    return urllib3.make_headers(**{kind: unquote(user if ":" in user else f"{user}:")}) if user else {}  # type: ignore[arg-type]


def _connections(scheme: str, host: str, ca_certs: str | None) -> urllib3.PoolManager:
    settings: dict[str, Any] = {"maxsize": 256}
    if scheme == "https" or ca_certs:  # One context, or each connection would load the certificates.
        settings["ssl_context"] = ssl.create_default_context(cafile=ca_certs)
    proxy = urllib.request.getproxies_environment().get(scheme)
    if not proxy or urllib.request.proxy_bypass_environment(host):  # type: ignore[attr-defined]
        return urllib3.PoolManager(**settings)
    proxy, user, _ = parted(proxy if "://" in proxy else f"http://{proxy}")
    return urllib3.ProxyManager(proxy, proxy_headers=_basic(user, "proxy_basic_auth"), **settings)


def _stat_of(response: urllib3.BaseHTTPResponse) -> Stat:
    """The size is -1 if the server does not say."""
    headers = response.headers
    if response.status == 200:
        size = headers.get("Content-Length", "")
    else:
        size = headers.get("Content-Range", "").rpartition("/")[2]
    modified = parsedate_tz(headers.get("Last-Modified", ""))
    tag = headers.get("ETag", "").removeprefix("W/").strip('"')
    return Stat(int(size) if size.isdigit() else -1, mktime_tz(modified) if modified else 0, tag)


class WebStore(Store):
    lists_trees = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise ValueError(f"storage_options for a web server may have {list(_OPTIONS)}, not {unknown}")
        bare, user, self._query = parted(url)
        self._scheme, self._host, path, _, _ = urlsplit(bare)
        self.key = unquote(path).strip("/")
        self._spelt = path  # A signature holds for one spelling.
        self._headers = _basic(user) | dict(options.get("headers") or {})
        self._ca_certs = options.get("ca_certs") and os.path.abspath(options["ca_certs"])
        self._has_ranges = True
        self._unknown_version = os.urandom(8).hex()

    def url(self, key: str) -> str:
        return f"{self._scheme}://{self._host}/{key}"

    def version(self, stat: Stat) -> str:
        version = super().version(stat) if stat.tag or stat.modified_s else self._unknown_version
        if self._query and not _SIGNED.search(self._query):  # Then it may choose the object.
            version += hashlib.sha256(self._query.encode()).hexdigest()[:8]
        return version

    def _fault(self, error: Exception) -> Fault:
        cause = getattr(error, "reason", None) or error
        errors = urllib3.exceptions
        if isinstance(cause, errors.ConnectTimeoutError | errors.ProxyError):
            return Fault.UNREACHABLE
        if isinstance(cause, errors.SSLError):
            return Fault.LASTING if "CERTIFICATE_VERIFY" in str(cause) else Fault.UNREACHABLE
        return (
            Fault.PASSING if isinstance(cause, errors.ProtocolError | errors.TimeoutError) else Fault.LASTING
        )

    @contextlib.contextmanager
    def _get(self, key: str, span: str = "", slash: str = "") -> Iterator[urllib3.BaseHTTPResponse]:
        where = self._scheme, self._host, self._ca_certs
        path = self._spelt if key == self.key and not slash else f"/{quote(key)}{slash if key else ''}"
        redirects = urllib3.Retry(
            None,
            0,
            0,
            10,
            other=0,
            respect_retry_after_header=False,
            remove_headers_on_redirect=self._headers,
        )
        _asking.store = self
        try:
            response = per_process(where, lambda: _connections(*where)).urlopen(
                "GET",
                f"{self._scheme}://{self._host}{path}{'?' if self._query else ''}{self._query}",
                headers=self._headers | ({"Range": f"bytes={span}"} if span else {}),
                retries=redirects,
                timeout=urllib3.Timeout(connect=store.CONNECT_S, read=store.STALL_S),
                preload_content=False,
                decode_content=False,
            )
        finally:
            _asking.store = None
        try:
            if response.status not in (200, 206, 416):
                wait = response.headers.get("Retry-After", "")
                fault = fault_of_status(response.status)
                raise Failed(fault, f"HTTP status {response.status}", int(wait) if wait.isdigit() else 0)
            yield response
        finally:
            if response.length_remaining is not None and response.length_remaining < 4096:
                response.drain_conn()
            response.close()  # A connection whose answer was read to its end is back in the pool by now.
            response.release_conn()

    def _stat(self, key: str) -> Stat:
        """By GET, since a signed URL refuses HEAD, and since this shows whether there are ranges."""
        with self._get(key, "0-0") as response:
            is_page = response.headers.get("Content-Type", "").startswith("text/html")
            if is_page and urlsplit(response.url or "").path.endswith("/"):
                raise Failed(Fault.MISSING, "it is a folder")
            found = _stat_of(response)
            if response.status == 416:
                return found._replace(size=0)
            if response.status == 200 and found.size:
                self._has_ranges = False
        if found.size >= 0:
            return found
        with self._get(key) as response:
            return _stat_of(response)._replace(size=sum(map(len, response.stream(2**20, False))))

    def _check(self, key: str, known: Stat, response: urllib3.BaseHTTPResponse) -> None:
        found = _stat_of(response)
        self._compare(key, known, found if found.size >= 0 else found._replace(size=known.size))

    def _read_unknown(self, key: str) -> bytes:
        with self._get(key) as response:
            return response.read(decode_content=False)

    def _read(self, key: str, known: Stat, start: int, stop: int) -> bytes:
        is_direct = stop <= _HEAD_BYTES or stop - start == known.size
        if self._has_ranges or is_direct:
            with self._get(key, f"{start}-{stop - 1}") as response:
                self._check(key, known, response)
                if response.status == 200:
                    self._has_ranges = self._has_ranges and stop - start == known.size
                    if is_direct:
                        return response.read(stop, decode_content=False)[start:]
                elif (given := response.headers.get("Content-Range", "")).startswith(f"bytes {start}-"):
                    return response.read(stop - start, decode_content=False)
                else:
                    raise Failed(Fault.LASTING, f"it gave the range {given!r} for {start}-{stop - 1}")

        def download() -> Iterator[bytes]:
            with self._get(key) as response:
                self._check(key, known, response)
                yield from response.stream(2**20, decode_content=False)

        return spool.read((self.url(key), self.version(known)), known.size, download, start, stop)

    def _list(self, key: str, deep: bool) -> Listing:
        if key.count("/") > self.key.count("/") + _MAX_DEPTH:
            raise Failed(
                Fault.LASTING, f"it lies over {_MAX_DEPTH} folders deep, so a link must lead in a circle"
            )
        with self._get(key, slash="/") as response:
            is_page = response.headers.get("Content-Type", "").startswith("text/html")
            page = response.read(_MAX_PAGE_BYTES, True).decode(errors="replace") if is_page else ""
            if is_page and response.length_remaining:
                raise Failed(Fault.PASSING, "its index page was cut short")
        base = self.url(quote(key)).rstrip("/") + "/"
        folders, files = set[str](), set[str]()
        for link in _LINK.findall(page):
            target = urljoin(base, re.split("[?#]", html.unescape("".join(link)))[0])
            name, slash, rest = unquote(target).removeprefix(unquote(base)).partition("/")
            if unquote(target).startswith(unquote(base)) and name not in ("", ".", "..") and not rest:
                (folders if slash else files).add(name)
        return Listing(list(folders), dict.fromkeys(files - folders))
