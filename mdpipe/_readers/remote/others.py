"""Any filesystem that fsspec knows."""

from __future__ import annotations

import datetime
import errno
import os
import time
from collections.abc import Mapping
from typing import Any

import fsspec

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
from mdpipe._util.urls import parted, shown

CHECK_EVERY_S = 10.0  # Asking about an object is rationed by some services, Hugging Face's among them.
# Each filesystem has its own names for these.
_TAGS = ("ETag", "etag", "generation", "blob_id", "CRC")
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")
_CHECKED = 4096


def _stat_of(info: Mapping[str, Any]) -> Stat:
    if info.get("size") is None:
        raise Failed(Fault.LASTING, "its filesystem does not give its size")
    tag, moment = (next(filter(None, map(info.get, names)), "") for names in (_TAGS, _TIMES))
    # One filesystem may give a time as a number in a listing, and as a datetime otherwise.
    seconds = moment.timestamp() if isinstance(moment, datetime.datetime) else moment
    if isinstance(seconds, int | float):
        return Stat(int(info["size"]), int(seconds), str(tag))
    return Stat(int(info["size"]), 0, str(tag or moment))


class FsspecStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._name = "fsspec", os.urandom(8).hex()
        self._unknown_version = self._name[1]
        try:
            self.key = self._connected()[1].rstrip("/")
        except Exception as error:
            cause = self.safe(f"{type(error).__name__}: {error}")
        else:
            first, chain, rest = url.partition("::") if "://" in url.partition("::")[0] else (url, "", "")
            bare = parted(first)[0].rstrip("/")
            self._before: str = (
                bare.removesuffix(self.key) if bare.endswith(self.key) else bare.split("://")[0] + "://"
            )
            self._after: str = chain + shown(rest)
            return
        raise ValueError(f"{shown(url)} cannot be opened: {cause}")

    def _connected(self) -> tuple[Any, str, dict[str, float]]:
        """The filesystem, the URL's path in it, and when each object was last seen unchanged."""
        # fsspec's own cache would hand a fork its parent's client.
        options = {"skip_instance_cache": True} | self._options
        found: Any = per_process(self._name, lambda: (*fsspec.core.url_to_fs(self._given, **options), {}))
        return found[0], found[1], found[2]

    def url(self, key: str) -> str:
        return self._before + key + self._after

    def version(self, stat: Stat) -> str:
        return super().version(stat) if stat.tag or stat.modified_s else self._unknown_version

    def _renew(self) -> None:
        forget(self._name)

    def _fault(self, error: Exception) -> Fault:
        status = getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))
        if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | KeyError):
            return Fault.MISSING
        if isinstance(status, int):
            return fault_of_status(status)
        if isinstance(error, PermissionError):
            return Fault.REFUSED
        if isinstance(error, TypeError | ValueError | AttributeError | NotImplementedError | ImportError):
            return Fault.LASTING
        # Anything else may be a lost connection, which a new client mends.
        is_busy = getattr(error, "errno", None) == errno.EBUSY
        return Fault.PASSING if is_busy else Fault.EXPIRED if self._has_answered else Fault.UNREACHABLE

    def _stat(self, key: str) -> Stat:
        if (info := self._connected()[0].info(key))["type"] == "directory":
            raise Failed(Fault.MISSING, "it is a folder")
        return _stat_of(info)

    def _read(self, key: str, known: Stat, start: int, stop: int) -> bytes:
        filesystem, _, checked = self._connected()
        data, now = filesystem.cat_file(key, start=start, end=stop), time.monotonic()
        if len(data) != stop - start or now >= checked.get(key, -CHECK_EVERY_S) + CHECK_EVERY_S:
            filesystem.invalidate_cache(key)
            self._compare(key, known, self._stat(key))
            if len(checked) > _CHECKED:
                checked.clear()
            checked[key] = now
        return bytes(data)

    def _list(self, key: str, deep: bool) -> Listing:
        filesystem, found = self._connected()[0], Listing([], {})
        for info in filesystem.find(key, detail=True).values() if deep else filesystem.ls(key, detail=True):
            name = info["name"].strip("/").removeprefix(key.strip("/")).strip("/")
            if name and info["type"] == "directory":
                found.folders.append(name)
            elif name:
                found.files[name] = _stat_of(info) if info["type"] == "file" else None
        return found
