"""Object stores on loopback, with delay, faults and counts, for tests and benchmarks.

`serving(folder)` is a mock that answers as a web server, S3 and Google Cloud Storage do. `real_s3(folder)` is
a proxy in front of `rclone serve s3`. In both, the folder's subfolders are the buckets.
"""

from __future__ import annotations

import contextlib
import fcntl
import html
import http.client
import json
import os
import random
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from email.utils import formatdate
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

KEY, SECRET = "test-key-id", "test-secret-8d1f0c"
NO_PROBES = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": "1"}
DEFAULTS = {
    "latency_s": 0.0,  # before each answer
    "fail": 0.0,  # the share of requests that get one of `faults`
    "faults": ["503", "500", "429", "reset", "cut"],  # or any status, or "expired", or "stall"
    "script": [],  # faults for the next requests, in order; None lets one pass
    "only": "",  # faults are for requests whose method and target match this pattern
    "needs": "",  # text without which a request's head gets 403
    "ranges": True,
    "lengths": True,
    "validators": True,
    "page": 1000,  # keys in a page of a listing
    "region": "",  # requests that are signed for another get 301
}
_CODES = {403: "AccessDenied", 404: "NoSuchKey", 429: "SlowDown", 500: "InternalError", 503: "SlowDown"}


class Usage(NamedTuple):
    """Since it was last asked for."""

    requests: int
    bytes: int  # of bodies
    faults: int
    most_in_flight: int
    log: list[str]  # "GET /bucket/key bytes=0-9", a request each


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes | tuple[str, int, int] = b""  # or a file, a start and a length


def _wait_while(condition: Callable[[], object]) -> None:
    """Not for ever, since a request may have been made to stall."""
    deadline = time.monotonic() + 3
    while condition() and time.monotonic() < deadline:
        time.sleep(0.002)


def _error(status: int, code: str = "", **headers: str) -> Answer:
    code = code or _CODES.get(status, "Unknown")
    return Answer(status, headers, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


def _iso(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(seconds))


class _Folder:
    def __init__(self, root: str, settings: dict[str, Any]) -> None:
        self._root, self._settings = root, settings

    def __call__(self, method: str, target: str, headers: dict[str, str]) -> Answer:
        path, query = unquote(urlsplit(target).path), dict(parse_qsl(urlsplit(target).query))
        if (region := self._settings["region"]) and f"/{region}/" not in headers.get("authorization", ""):
            return _error(301, "PermanentRedirect", **{"x-amz-bucket-region": region})
        if google := re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?", path):
            return self._google(*google.groups(), query, headers)
        if "list-type" in query:
            return self._s3_list(path.strip("/"), query)
        local = self._root + os.path.normpath(path)
        if not os.path.isdir(local):
            return self._object(local, headers)
        if "x-amz-content-sha256" in headers or "amz-sdk-request" in headers:  # S3 has no folders
            return _error(404) if "/" in path.strip("/") else Answer(200, {})
        if not path.endswith("/"):
            return Answer(301, {"Location": quote(path) + "/"})
        names = ["../", *(each.name + "/" * each.is_dir() for each in os.scandir(local))]
        page = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>\n' for name in names)
        return Answer(200, {"Content-Type": "text/html"}, page.encode())

    def _object(self, path: str, asked: dict[str, str]) -> Answer:
        if not os.path.isfile(path):
            return _error(404)
        status, headers = os.stat(path), {}
        size = status.st_size
        if self._settings["validators"]:
            headers["ETag"] = f'"{status.st_mtime_ns:x}-{size:x}"'
            headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", asked.get("range", ""))
        if not span or not self._settings["ranges"]:
            return Answer(200, headers, (path, 0, size))
        start, stop = int(span[1]), min(int(span[2] or size) + 1, size)
        if start >= size:
            return _error(416, "InvalidRange", **{"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return Answer(206, headers, (path, start, stop - start))

    def _page(self, bucket: str, query: dict[str, str], after: str, most: int) -> tuple[list[Any], str]:
        """Keys with their status, which is None for a common prefix; and the token of the next page."""
        root, prefix, found = os.path.join(self._root, bucket), query.get("prefix", ""), {}
        for parent, _, names in os.walk(os.path.join(root, os.path.dirname(prefix))):
            for key in (os.path.relpath(os.path.join(parent, name), root) for name in names):
                if key.startswith(prefix) and query.get("delimiter") and "/" in key[len(prefix) :]:
                    found[key[: key.index("/", len(prefix)) + 1]] = None
                elif key.startswith(prefix):
                    found[key] = os.stat(os.path.join(root, key))
        keys, most = sorted(key for key in found if key > after), min(most, self._settings["page"])
        return [(key, found[key]) for key in keys[:most]], keys[most - 1] if len(keys) > most else ""

    def _s3_list(self, bucket: str, query: dict[str, str]) -> Answer:
        if not os.path.isdir(os.path.join(self._root, bucket)):
            return _error(404, "NoSuchBucket")
        after, most = query.get("continuation-token", ""), int(query.get("max-keys", 1000))
        page, token = self._page(bucket, query, after, most)
        parts = [f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(bool(token)).lower()}</IsTruncated>"]
        parts += [f"<NextContinuationToken>{html.escape(token)}</NextContinuationToken>"] * bool(token)
        for key, status in page:
            if status is None:
                parts.append(f"<CommonPrefixes><Prefix>{html.escape(key)}</Prefix></CommonPrefixes>")
            else:
                facts = f"<Size>{status.st_size}</Size><LastModified>{_iso(status.st_mtime)}</LastModified>"
                parts.append(f"<Contents><Key>{html.escape(key)}</Key>{facts}</Contents>")
        return Answer(200, {}, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    def _google(self, bucket: str, lists: str, key: str, query: dict[str, str], asked: Any) -> Answer:
        def described(key: str, status: os.stat_result) -> dict[str, str]:
            facts = {"size": str(status.st_size), "generation": str(status.st_mtime_ns)}
            return {"bucket": bucket, "name": key, "timeCreated": _iso(status.st_mtime), **facts}

        path = os.path.join(self._root, bucket, key or "")
        if not (os.path.isfile if key else os.path.isdir)(path):
            return _error(404)
        if query.get("generation", "") not in ("", str(os.stat(path).st_mtime_ns)):
            return _error(404)
        if query.get("alt") == "media":
            return self._object(path, asked)
        document: dict[str, Any] = described(key, os.stat(path)) if key else {"name": bucket}
        if lists and not key:
            page, token = self._page(bucket, query, query.get("pageToken", ""), 1000)
            document = {
                "items": [described(*each) for each in page if each[1]],
                "prefixes": [name for name, status in page if not status],
                "nextPageToken": token,
            }
        return Answer(200, {"Content-Type": "application/json"}, json.dumps(document).encode())


class _Upstream:
    """Requests go on unchanged, Host included, so their signatures still hold."""

    def __init__(self, port: int) -> None:
        self._port, self._own = port, threading.local()

    def __call__(self, method: str, target: str, headers: dict[str, str]) -> Answer:
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        self._own.connection.request(method, target, headers=headers)
        response = self._own.connection.getresponse()
        kept = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        return Answer(response.status, kept, response.read())


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, behind: str) -> None:
        super().__init__(listener.getsockname(), _Connection, bind_and_activate=False)
        self.socket, self.lock, self.settings = listener, threading.Lock(), dict(DEFAULTS)
        self.answer = _Upstream(int(behind)) if behind.isdigit() else _Folder(behind, self.settings)
        self.draws = random.Random(0)
        self.log: list[str] = []
        self.bytes = self.faults = self.in_flight = self.most = 0

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)

    def control(self, target: str) -> Answer:
        _wait_while(lambda: target == "/-/usage" and self.in_flight)  # bytes are counted as they are sent
        with self.lock:
            if target != "/-/usage":
                self.settings.update(json.loads(unquote(target.removeprefix("/-/set/"))))
                return Answer(200, {}, b"null")
            usage = Usage(len(self.log), self.bytes, self.faults, self.most, self.log)
            self.log, self.bytes, self.faults, self.most = [], 0, 0, self.in_flight
        return Answer(200, {}, json.dumps(usage).encode())

    def admit(self, line: str) -> str | None:
        """Counts a request, and chooses its fault."""
        with self.lock:
            self.log.append(line)
            self.in_flight += 1
            self.most, fault = max(self.most, self.in_flight), None
            if re.search(self.settings["only"], line):
                if self.settings["script"]:
                    fault = self.settings["script"].pop(0)
                elif self.draws.random() < self.settings["fail"]:
                    fault = self.draws.choice(self.settings["faults"])
            self.faults += fault is not None
            return fault


class _Connection(socketserver.StreamRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        while head := [line.decode("latin-1").strip() for line in iter(self._line, b"")]:
            method, target, _ = head[0].split()
            headers = {
                name.lower(): value.strip() for name, _, value in (each.partition(":") for each in head[1:])
            }
            if target.startswith("/-/"):
                self._send(method, self.server.control(target), counted=False)
                continue
            fault = self.server.admit(f"{method} {target} {headers.get('range', '')}".strip())
            try:
                time.sleep(self.server.settings["latency_s"])
                if self.server.settings["needs"] not in "\n".join(head):
                    fault = "403"
                goes_on = self._answer(method, target, headers, fault)
            finally:
                with self.server.lock:
                    self.server.in_flight -= 1
            if not goes_on or headers.get("connection") == "close":
                return

    def _line(self) -> bytes:
        return self.rfile.readline().strip()

    def _answer(self, method: str, target: str, headers: dict[str, str], fault: str | None) -> bool:
        if fault == "stall":
            self.rfile.read()  # until the client gives up
            return False
        if fault == "reset" or (fault == "cut" and method == "HEAD"):
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.request.detach())
            return False
        if fault in (None, "cut"):
            return self._send(method, self.server.answer(method, target, headers), cut=bool(fault))
        return self._send(method, _error(400, "ExpiredToken") if fault == "expired" else _error(int(fault)))

    def _send(self, method: str, answer: Answer, cut: bool = False, counted: bool = True) -> bool:
        """Whether the connection stays open."""
        status, headers, body = answer
        size = len(body) if isinstance(body, bytes) else body[2]
        has_length = isinstance(body, bytes) or self.server.settings["lengths"]
        headers = {
            **({"Content-Length": size} if has_length else {"Transfer-Encoding": "chunked"}),
            **headers,
        }
        lines = [f"HTTP/1.1 {status} -", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        head, sent = "\r\n".join(lines).encode("latin-1"), 0 if method == "HEAD" else size // (1 + cut)
        with self.server.lock:
            self.server.bytes += sent * counted
        if isinstance(body, bytes) or method == "HEAD":
            self.request.sendall(head + (body[:sent] if isinstance(body, bytes) else b""))
            return not cut
        self.request.sendall(head if has_length else b"%s%x\r\n" % (head, size))
        with open(body[0], "rb") as file:
            if sent:
                self.request.sendfile(file, body[1], sent)
        if not has_length and not cut:
            self.request.sendall(b"\r\n0\r\n\r\n" if size else b"\r\n")
        return not cut


class Store(NamedTuple):
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def s3_options(self) -> dict[str, str]:
        """For `storage_options`. Set NO_PROBES in the environment too, and run under `isolated`."""
        return {"key": KEY, "secret": SECRET, "region": "us-east-1", "endpoint_url": self.url}

    def set(self, **settings: Any) -> None:
        """Change any of DEFAULTS."""
        assert settings.keys() <= DEFAULTS.keys(), settings
        self._ask("set/" + quote(json.dumps(settings)))

    def usage(self) -> Usage:
        """Since the last call. A read ahead that this process has given up on must not count in the next."""
        fetching = sys.modules.get("mdpipe._readers.remote.overlap")
        _wait_while(lambda: fetching and fetching.threads._busy)
        return Usage(*self._ask("usage"))

    def _ask(self, what: str) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", f"/-/{what}")
            return json.load(connection.getresponse())


@contextlib.contextmanager
def _in_front_of(behind: str, settings: dict[str, Any]) -> Iterator[Store]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-IS", __file__, "serve", str(listener.fileno()), behind]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]) as server:
            try:
                store = Store(listener.getsockname()[1])
                store.set(**settings)
                yield store
            finally:
                server.kill()  # a fork of this process may hold its input open


def serving(folder: str | os.PathLike[str], **settings: Any) -> contextlib.AbstractContextManager[Store]:
    """The mock, in a process of its own. It checks no signature, and costs little CPU."""
    return _in_front_of(os.path.abspath(folder), settings)


@contextlib.contextmanager
def real_s3(folder: str | os.PathLike[str], **settings: Any) -> Iterator[Store]:
    """rclone, which checks signatures, behind the proxy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["rclone", "serve", "s3", os.fspath(folder), f"--addr=127.0.0.1:{port}", "--config=", "-q"]
    command += [f"--auth-key={KEY},{SECRET}", "--dir-cache-time=0s", "--etag-hash="]
    with subprocess.Popen(command) as rclone:
        try:
            while True:
                assert rclone.poll() is None, "rclone has ended"
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            with _in_front_of(str(port), settings) as store:
                yield store
        finally:
            rclone.kill()


def isolated(command: Sequence[str]) -> list[str]:
    """A command that runs this one with NO_PROBES, in a network namespace that has only loopback."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    return [*unshare, sys.executable, "-IS", __file__, "loopback", *command]


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def _main(what: str, *arguments: str) -> None:
    if what == "loopback":
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
        direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        os.execvpe(arguments[0], arguments, direct | NO_PROBES)
    server = _Server(socket.socket(fileno=int(arguments[0])), arguments[1])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # so that it cannot outlive its parent
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
