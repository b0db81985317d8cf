"""S3 and Google Cloud Storage, through pyarrow.fs."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar
from urllib.parse import unquote

from mdpipe._readers.remote import store
from mdpipe._readers.remote.store import (
    Failed,
    Fault,
    Listing,
    Stat,
    Store,
    fault_of_status,
    forget,
    per_process,
)
from mdpipe._util.urls import parted

_REQUESTS_A_CLIENT = 24  # pyarrow gives an S3 client 25 connections.
_HANDLES = 256


def _seconds(text: bytes) -> int:
    return int(datetime.datetime.fromisoformat(text.decode()[:19] + "+00:00").timestamp()) if text else 0


class _Bucket(Store):
    """pyarrow opens an object by one request, which shows its version, and reads a range by another."""

    modules = ("pyarrow.fs",)
    scheme: ClassVar[str]
    _names: ClassVar[dict[str, str]]  # pyarrow's name for each option
    _headers: ClassVar[tuple[str, str]]  # of an object's time, and of its tag
    _advice: ClassVar[str]

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        bare, user, query = parted(url)
        self.key = bare.partition("://")[2].rstrip("/")
        if query or not self.key:
            raise ValueError(f"{bare} must name a bucket, and have no query: settings go in storage_options")
        flat = {name: value for name, value in options.items() if name != "client_kwargs"}
        flat |= options.get("client_kwargs") or {}
        flat |= dict(zip(("key", "secret"), map(unquote, user.split(":", 1)))) if user else {}
        if unknown := sorted(set(flat) - {*self._names, *self._names.values()}):
            known = f"{', '.join(self._names)}; {self._advice}"
            raise ValueError(f"storage_options for {self.scheme}:// has {unknown}, and may have {known}")
        self._settings = {
            self._names.get(name, name): each for name, each in flat.items() if each is not None
        }

    @property
    def _name(self) -> tuple[str, str]:
        """Stores with the same settings share their clients."""
        return self.scheme, repr(sorted(self._settings.items()))

    @abstractmethod
    def _connect(self) -> Any: ...

    def url(self, key: str) -> str:
        return f"{self.scheme}://{key}"

    def version(self, stat: Stat) -> str:
        return str(stat.modified_s or stat.tag)  # A listing has no tags, and must give the same version.

    def trusts(self, listed: Stat | None) -> bool:
        return listed is not None and not listed.is_fresh()

    def _renew(self) -> None:
        forget(self._name)

    @contextlib.contextmanager
    def _client(self) -> Iterator[tuple[Any, dict[Any, Any]]]:
        """A filesystem with a connection to spare, and the objects that are open in it."""
        seats: list[tuple[Any, dict[Any, Any]]] = per_process(self._name, list)
        try:
            seat = seats.pop()
        except IndexError:
            try:
                seat = self._connect(), {}
            except (TypeError, ValueError, ImportError) as error:
                raise Failed(Fault.LASTING, f"pyarrow cannot make a client: {error}") from None
            seats += [seat] * (_REQUESTS_A_CLIENT - 1)
        try:
            yield seat
        finally:
            seats.append(seat)

    def _open(self, client: Any, key: str) -> tuple[Any, Stat]:
        if "/" not in key:
            raise Failed(Fault.MISSING, "it is a bucket")
        handle = client.open_input_file(key)
        modified, tag = (handle.metadata().get(name, b"") for name in self._headers)
        return handle, Stat(handle.size(), _seconds(modified), tag.decode().strip('"'))

    def _stat(self, key: str) -> Stat:
        with self._client() as (client, _):
            return self._open(client, key)[1]

    def _read_unknown(self, key: str) -> bytes:
        with self._client() as (client, _):
            handle, found = self._open(client, key)
            if len(data := handle.read()) != found.size:
                raise Failed(Fault.PASSING, f"it gave {len(data)} of its {found.size} bytes")
            return bytes(data)

    def _read(self, key: str, known: Stat, start: int, stop: int) -> bytes:
        with self._client() as (client, handles):
            if (handle := handles.get((key, known))) is None:
                handle, found = self._open(client, key)
                self._compare(key, known, found)
                if stop - start == known.size:
                    return bytes(handle.read())
                self._keep(handle)
                handles[key, known] = handle
                for oldest in list(handles)[:-_HANDLES]:
                    handles.pop(oldest, None)
            try:
                data = handle.read_at(stop - start, start)
            except Exception as error:
                handles.pop((key, known), None)  # The next attempt opens it again, and sees any change.
                if isinstance(error, FileNotFoundError):  # Google says so of a generation that was replaced.
                    self._check_unchanged(client, key, known)
                raise
            self._confirm(client, key, known)
            return bytes(data)

    def _check_unchanged(self, client: Any, key: str, known: Stat) -> None:
        self._compare(key, known, self._open(client, key)[1])

    def _keep(self, handle: Any) -> None:
        """Make an open object ready for ranged reads."""

    def _confirm(self, client: Any, key: str, known: Stat) -> None:
        """Make sure that what was just read is of the known version."""

    def _list(self, key: str, deep: bool) -> Listing:
        from pyarrow import fs

        found = Listing([], {})
        with self._client() as (client, _):
            for entry in client.get_file_info(fs.FileSelector(key, recursive=deep)):
                name = entry.path[len(key) :].strip("/")
                if entry.is_file and name:
                    found.files[name] = Stat(entry.size, (entry.mtime_ns or 0) // 10**9)
                elif name:
                    found.folders.append(name)
        return found


class S3Store(_Bucket):
    scheme = "s3"
    _names = {  # noqa: RUF012
        "key": "access_key",
        "secret": "secret_key",
        "token": "session_token",
        "anon": "anonymous",
        "endpoint_url": "endpoint_override",
        "aws_access_key_id": "access_key",
        "aws_secret_access_key": "secret_key",
        "aws_session_token": "session_token",
        "region_name": "region",
        **{
            name: name
            for name in (
                *("region", "role_arn", "session_name", "external_id", "scheme", "proxy_options"),
                *("force_virtual_addressing", "connect_timeout", "request_timeout", "tls_ca_file_path"),
            )
        },
    }
    _headers = "Last-Modified", "ETag"
    _advice = "for a profile set AWS_PROFILE, and for s3fs and its options write s3a://"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        variables = {
            "endpoint_override": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
            "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        }
        for setting, names in variables.items():
            if value := next(filter(None, map(os.environ.get, names)), None):
                self._settings.setdefault(setting, value)

    def _connect(self) -> Any:
        from pyarrow import fs

        # Its own few retries save a long listing from starting again when one page fails.
        retries = fs.AwsDefaultS3RetryStrategy(max_attempts=3)
        waits = {"connect_timeout": store.CONNECT_S, "request_timeout": store.STALL_S}
        return fs.S3FileSystem(retry_strategy=retries, **waits | self._settings)

    def _confirm(self, client: Any, key: str, known: Stat) -> None:
        self._check_unchanged(client, key, known)  # pyarrow can send no If-Match.

    def _follow_region(self) -> None:
        """pyarrow names the right region only in the error of a request about the bucket itself."""
        try:
            with self._client() as (client, _):
                client.get_file_info(self.key.partition("/")[0])
        except OSError as error:
            if moved := re.search(r"the bucket is located in '([\w-]+)'", str(error)):
                self._settings["region"] = moved[1]

    def _fault(self, error: Exception) -> Fault:
        text = str(error).rpartition("AWS Error ")[2]
        if text.startswith("UNKNOWN (HTTP status 301"):
            self._follow_region()
            return Fault.REFUSED
        if isinstance(error, FileNotFoundError) or re.match(
            "NO_SUCH_|RESOURCE_NOT_FOUND|Not a regular", text
        ):
            return Fault.MISSING
        if re.search("REQUEST_EXPIRED|ExpiredToken|TokenRefreshRequired", text):
            return Fault.EXPIRED
        if re.match("ACCESS_DENIED|INVALID_ACCESS|INVALID_CLIENT|SIGNATURE_|INVALID_SIG|MISSING_AUTH", text):
            return Fault.REFUSED
        if status := re.match(r"UNKNOWN \(HTTP status (\d+)", text):
            return Fault.PASSING if status[1] in ("200", "206", "416") else fault_of_status(int(status[1]))
        if text.startswith("NETWORK_CONNECTION"):
            return Fault.PASSING if re.search(r"curlCode: (18|52|55|56)\b", text) else Fault.UNREACHABLE
        is_passing = re.match("SLOW_DOWN|THROTTLING|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|REQUEST_TIME", text)
        return Fault.PASSING if is_passing else Fault.LASTING


class GoogleStore(_Bucket):
    """An open object is one generation of it, so a read needs no check afterwards."""

    scheme = "gs"
    _names = {  # noqa: RUF012
        "token": "access_token",
        "anon": "anonymous",
        "endpoint_url": "endpoint_override",
        "project": "project_id",
        **{name: name for name in ("scheme", "target_service_account", "credential_token_expiration")},
    }
    _headers = "timeCreated", "generation"
    _advice = "for a key file set GOOGLE_APPLICATION_CREDENTIALS, and for gcsfs and its options write gcs://"

    def _connect(self) -> Any:
        from pyarrow import fs

        settings = dict(self._settings)
        if (token := settings.pop("access_token", "google_default")) == "anon":
            settings["anonymous"] = True
        elif not isinstance(token, str) or token.endswith(".json"):
            raise ValueError(f"`token` must be an access token or 'anon'; {self._advice}")
        elif token != "google_default":
            later = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=365)
            settings = {"access_token": token, "credential_token_expiration": later} | settings
        if "://" in settings.get("endpoint_override", ""):
            settings["scheme"], settings["endpoint_override"] = settings["endpoint_override"].split("://")
        return fs.GcsFileSystem(retry_time_limit=datetime.timedelta(seconds=3), **settings)

    def _list(self, key: str, deep: bool) -> Listing:
        """pyarrow lists one level without the folders that have no marker object, so ask for all levels."""
        whole = super()._list(key, True)
        if deep:
            return whole
        folders = {name.partition("/")[0] for name in whole.folders}
        folders |= {name.partition("/")[0] for name in whole.files if "/" in name}
        return Listing(list(folders), {name: stat for name, stat in whole.files.items() if "/" not in name})

    def _keep(self, handle: Any) -> None:
        handle.seek(handle.size() - 1)  # Opening began a download of the whole object, which this ends.

    def _fault(self, error: Exception) -> Fault:
        text = str(error)
        if isinstance(error, FileNotFoundError) or re.search(
            "NOT_FOUND|No such file|Cannot open directory|Cannot use file .* as a directory", text
        ):
            return Fault.MISSING
        if re.search(r"CURL error \[(5|6|7|28|35|60)\]|OAuth2", text):
            return Fault.UNREACHABLE
        if re.search("PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT", text):
            return Fault.REFUSED
        return Fault.PASSING if "google::cloud::Status" in text else Fault.LASTING
