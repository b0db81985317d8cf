"""The remote kinds of `DataFile` and `Location`."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, ClassVar, cast

from mdpipe._readers.files import DataFile, Location, digest, refuse_pointer
from mdpipe._readers.remote.overlap import overlapped
from mdpipe._readers.remote.store import Stat, Store, joined
from mdpipe._readers.remote.stream import FIRST_BYTES, Stream

if TYPE_CHECKING:
    from mdpipe._readers.remote.kept import Kept

_REQUEST_BYTES = 2**23
_POINTER_BYTES = range(126, 138)  # of a Git LFS pointer as Git writes it; each look is a request


@dataclass(frozen=True)
class RemoteFile(DataFile):
    place: RemoteLocation = field(repr=False)
    stat: Stat = field(repr=False)
    is_fresh: bool = field(repr=False, default=False)  # so its time may not tell it from its next version

    remote: ClassVar[bool] = True

    @property
    def version(self) -> str:
        return self.place.store.version(self.stat)

    def check(self) -> None:
        """Each read checks."""

    def identity(self) -> str:
        """By name and size, since a request for each of 10,000 shards would slow every start."""
        return digest(self.place.name, self.size)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if stop - start <= 2 * _REQUEST_BYTES:
            return self._read(start, stop) if start < stop else b""
        starts = range(start, stop, _REQUEST_BYTES)
        parts = ((_REQUEST_BYTES, partial(self._read, at, min(at + _REQUEST_BYTES, stop))) for at in starts)
        return b"".join(overlapped(parts))

    def _read(self, start: int, stop: int) -> bytes:
        fetch = partial(self.place.store.read, self.place.key, self.stat)
        if self.place.kept is None:
            return fetch(start, stop)
        name = digest(self.path, self.size, self.version, self.stat.tag * self.is_fresh)
        return self.place.kept.read(name, self.size, start, stop, fetch)

    def beside(self, name: str) -> DataFile | None:
        return (self.place.parent / name).neighbour()

    def open(self, stop: int | None = None) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(Stream(self.read, self.size, stop), FIRST_BYTES))


@dataclass(frozen=True)
class RemoteLocation(Location):
    store: Store = field(repr=False)
    key: str = field(repr=False)
    kept: Kept | None = field(repr=False)

    remote: ClassVar[bool] = True

    def at(self, key: str) -> RemoteLocation:
        return replace(self, path=self.store.url(key), key=key)

    def __truediv__(self, name: str) -> RemoteLocation:
        return self.at(joined(self.key, name))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> RemoteLocation:
        return self.at(self.key.rpartition("/")[0])

    def is_file(self) -> bool:
        return self.store.stat(self.key) is not None

    def is_folder(self) -> bool:
        return any(self.store.listing(self.key))

    def exists(self) -> bool:
        return self.is_file() or self.is_folder()

    def entries(self) -> tuple[list[str], list[str]]:
        folders, files = self.store.listing(self.key)
        return list(folders), list(files)

    def trees(self, folders: list[str]) -> Iterator[dict[str, Stat | None]]:
        return self.store.trees(self.key, folders)

    def read(self) -> bytes:
        if self.kept is not None and (stat := self.store.stat(self.key)) is not None:
            return self.as_of(stat).read(0, stat.size)
        return self.store.read_unknown(self.key)

    def read_listed(self, size: int, modified_s: int) -> bytes:
        """The whole object, which must be as a listing had it. A size of -1 is unknown."""
        if size < 0 or (self.kept is not None and not modified_s):
            return self.read()
        return self.as_of(Stat(size, modified_s)).read(0, size)

    def as_of(self, stat: Stat) -> RemoteFile:
        return RemoteFile(self.path, stat.size, stat.modified_s * 10**9, "", self, stat, stat.is_fresh())

    def file(self) -> RemoteFile:
        if (stat := self.store.stat(self.key)) is None:
            raise ValueError(f"{self.path} does not exist")
        return self.checked(stat)

    def checked(self, stat: Stat) -> RemoteFile:
        if not stat.size:
            raise ValueError(f"{self.path} is empty")
        file = self.as_of(stat)
        if stat.size in _POINTER_BYTES:
            refuse_pointer(file)
        return file

    def neighbour(self) -> RemoteFile | None:
        """For a file that need not be there. Without leave to list, S3 refuses what is only missing."""
        stat = self.store.stat(self.key, is_optional=True)
        return self.as_of(stat) if stat and stat.size else None
