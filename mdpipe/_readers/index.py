"""How many rows each file has, and where they lie: found once, and kept in the user's cache."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers import index_entry
from mdpipe._readers.files import DataFile, digest
from mdpipe._readers.index_build import Scan, claimed, in_parallel
from mdpipe._readers.index_entry import Bounds, Entry
from mdpipe._util.files import user_cache, write_atomically

KEPT_FROM_BYTES = 2**22  # Less local data than this is scanned again, and leaves nothing in the cache.
PATIENCE_S = 30.0  # How long another job may take over a file, plus a second for each of:
_SLOWEST_BYTES_A_SECOND = 5 * 2**20
_LOADED = 256  # twice the files that a shuffle has open
_END_BYTES = 2**14


def beside(file: DataFile, name: str) -> bytes | None:
    """The content of the file of this name in a data file's folder, if there is one."""
    found = file.beside(name)
    return None if found is None else found.read(0, found.size)


def _name_beside(file: DataFile) -> str:
    return f".{os.path.basename(file.path)}.mdindex"  # Hidden, so that no pattern takes it for data.


class Index:
    """An entry for each file, loaded when it is needed. Nothing here grows with the number of rows.

    `scan(file)` must be picklable. It gives the n + 1 rising bounds of the file's n rows, or just n.
    `kind` names the format, the version of the scan, and each option that changes its result.
    `foreign(file)` is tried first, and gives the bounds from another tool's index, or None.
    `counts` are those that the data's own list of files states.
    """

    def __init__(
        self,
        files: Sequence[DataFile],
        kind: str,
        scan: Scan,
        foreign: Scan | None = None,
        counts: Sequence[int] | None = None,
    ) -> None:
        self.files = files
        self.folder = user_cache("index")
        self._kind, self._scan, self._foreign = kind, scan, foreign
        self._counts = None if counts is None else np.array(counts, np.int64)
        is_local = not any(file.remote for file in files)
        self._is_small = is_local and sum(file.size for file in files) < KEPT_FROM_BYTES
        self._keeps = not self._is_small
        self._unkept: dict[int, Entry] = {}
        self._loaded: dict[int, Entry] = {}
        self._verified: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": {}, "_verified": set()}

    def counts(self) -> NDArray[np.int64]:
        """The rows of every file. What is missing is built, in parallel."""
        if self._counts is None:
            owner = self._owner_of_all()
            listed = index_entry.load(self._path(owner), owner)
            if listed is not None and listed.bounds is not None:
                self._counts = np.diff(listed.bounds).astype(np.int64)
            else:
                self._counts = self._complete()
        return self._counts

    def is_complete(self) -> bool:
        """Whether no file needs a scan. If one has an index beside it, the others are taken to have one."""
        if os.path.exists(self._path(self._owner_of_all())):
            return True
        for number, file in enumerate(self.files):
            if number not in self._unkept and not os.path.exists(self._path(self._owner(number))):
                return self._ready_made(file) is not None
        return True

    def bounds(self, number: int) -> Bounds:
        """Where a file's rows lie. The file is scanned if need be."""
        bounds = self.bounds_if_any(number)
        assert bounds is not None
        return bounds

    def bounds_if_any(self, number: int) -> Bounds | None:
        """The same, or None where the scan gives only a count."""
        return self._checked(number, self._entry(number)).bounds

    def stored(self, number: int, search: bool = False) -> Bounds | None:
        """The same, or None if that would take a scan. With `search`, indexes beside the file are tried."""
        entry = self._stored(number)
        if entry is None and search and (entry := self._ready_made(self.files[number])):
            self._keep(number, entry)
        return None if entry is None else self._checked(number, entry).bounds

    def keep(self, number: int, found: Any) -> None:
        """Take what a reader saw on its way through a whole file: what `scan` would have given."""
        entry = self._checked(number, Entry.of(found))
        if self._stored(number) is None:
            self._keep(number, entry)

    def _checked(self, number: int, entry: Entry) -> Entry:
        if self._counts is not None and entry.rows != self._counts[number]:
            self.forget(number)
            listed = f"its index or list of shards says {self._counts[number]}"
            raise ValueError(f"{self.files[number].path} has {entry.rows} rows, but {listed}")
        return entry

    def forget(self, number: int) -> None:
        """Drop an entry that the data contradicts."""
        self._unkept.pop(number, None)
        self._loaded.pop(number, None)
        for owner in (self._owner(number), self._owner_of_all()):
            with contextlib.suppress(OSError):
                os.unlink(self._path(owner))

    def build(self, beside: bool = False) -> None:
        """Store every entry, however small the data, or raise. With `beside`, next to each file too."""
        if beside and (remote := [file.path for file in self.files if file.remote]):
            raise ValueError(f"cannot write beside {remote[0]}: index a local copy, and upload the results")
        self._keeps, self._unkept = True, {}
        self._counts = self._complete()
        if self._unkept and not beside:
            raise OSError(f"the index cannot be written to {self.folder}; point XDG_CACHE_HOME elsewhere")
        for number, file in enumerate(self.files if beside else ()):
            path = os.path.join(os.path.dirname(file.path), _name_beside(file))
            write_atomically(path, self._entry(number).encoded(self._owner_anywhere(file)))

    def complete(self) -> None:
        """Build the entries that are missing, even if the counts are known."""
        self._counts = self._complete()

    def _owner(self, number: int) -> str:
        file = self.files[number]
        return digest(index_entry.VERSION, self._kind, file.path, file.size, file.version)

    def _owner_of_all(self) -> str:
        return digest("counts", *map(self._owner, range(len(self.files))))

    def _owner_anywhere(self, file: DataFile) -> str:
        """A copy has another path and time, so an entry that travels with it goes by the content's ends."""
        head, tail = min(_END_BYTES, file.size), max(0, file.size - _END_BYTES)
        return digest(self._kind, file.size, bytes(file.read(0, head)), bytes(file.read(tail, file.size)))

    def _path(self, owner: str) -> str:
        return os.path.join(self.folder, f"{owner}.mdindex")

    def _stored(self, number: int) -> Entry | None:
        entry = self._unkept.get(number) or self._loaded.pop(number, None)
        if entry is None:
            owner = self._owner(number)
            entry = index_entry.load(self._path(owner), owner, verify=number not in self._verified)
        if entry is not None:
            self._verified.add(number)
            self._loaded[number] = entry
            for oldest in list(self._loaded)[:-_LOADED]:
                self._loaded.pop(oldest, None)
        return entry

    def _entry(self, number: int) -> Entry:
        entry = self._stored(number) or self._make(number, self._scan, True)
        assert entry is not None
        return entry

    def _make(self, number: int, scan: Scan, wait: bool) -> Entry | None:
        """None if another job is making this entry, unless told to `wait` for that."""
        file, owner = self.files[number], self._owner(number)
        if not self._has_folder():
            return self._keep(number, self._find(file, scan))
        patience_s = PATIENCE_S + file.size / _SLOWEST_BYTES_A_SECOND if wait else 0
        with claimed(f"{self._path(owner)}.lock", patience_s) as is_mine:
            if not is_mine and not wait:
                return None
            return index_entry.load(self._path(owner), owner) or self._keep(number, self._find(file, scan))

    def _find(self, file: DataFile, scan: Scan) -> Entry:
        return self._ready_made(file) or Entry.of(scan(file))

    def _ready_made(self, file: DataFile) -> Entry | None:
        data = beside(file, _name_beside(file))
        if data and (entry := index_entry.decoded(bytes(data), self._owner_anywhere(file))):
            return entry
        found = self._foreign and self._foreign(file)
        return None if found is None else Entry.of(found)

    def _has_folder(self) -> bool:
        if self._keeps:
            with self._writing():
                os.makedirs(self.folder, 0o700, exist_ok=True)
        return self._keeps

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warned, self._keeps = not self._keeps, False
            if not warned:
                message = "the index cannot be kept in %s (%s), so each job builds it; set XDG_CACHE_HOME"
                logging.getLogger("mdpipe").warning(message, self.folder, error.strerror)

    def _write(self, owner: str, entry: Entry) -> bool:
        if self._has_folder():
            with self._writing():
                write_atomically(self._path(owner), entry.encoded(owner))
                return True
        return False

    def _keep(self, number: int, entry: Entry) -> Entry:
        if not self._write(self._owner(number), entry):
            self._unkept[number] = entry
        return entry

    def _complete(self) -> NDArray[np.int64]:
        counts, missing = np.zeros(len(self.files), np.int64), []
        for number in range(len(self.files)):
            owner = self._owner(number)
            if entry := self._unkept.get(number) or index_entry.load(self._path(owner), owner, False):
                counts[number] = entry.rows
            else:
                missing.append(number)

        def work(place: int, scan: Scan, wait: bool) -> bool:
            if entry := self._make(missing[place], scan, wait):
                counts[missing[place]] = entry.rows
            return entry is not None

        if missing and not self._is_small:
            in_parallel([self.files[number] for number in missing], self._scan, work)
        else:
            for place in range(len(missing)):
                work(place, self._scan, True)
        self._write(self._owner_of_all(), Entry.of(np.cumsum([0, *counts])))  # so that a start opens one file
        return counts


def _running_totals(scan: Scan, file: DataFile) -> NDArray[np.int64]:
    return np.cumsum([0, *scan(file)], dtype=np.int64)


def split_index(files: Sequence[DataFile], kind: str, scan: Scan) -> Index:
    """For files that are cut into splits: `scan(file)` gives the rows of each. The bounds are then rows."""
    return Index(files, kind, partial(_running_totals, scan))


def split_counts(files: Sequence[DataFile], kind: str, scan: Scan) -> NDArray[np.int64]:
    """The rows of every split, file after file."""
    index = split_index(files, kind, scan)
    index.complete()
    return np.concatenate([np.diff(index.bounds(number).astype(np.int64)) for number in range(len(files))])
