"""One `cache()` in a running pipeline: the ops that it stands for, their fingerprint, and its store."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._kernels import flatten
from mdpipe._ops.counting import EditOp
from mdpipe._ops.filter import FilterOp
from mdpipe._ops.indexed_source import IndexedOp, ItemsOp
from mdpipe._ops.keys import INDEX, POSITION
from mdpipe._ops.split_source import ROW_BITS, SplitReaderOp
from mdpipe._plan.errors import Fatal
from mdpipe._readers.contract import IndexedReader, fingerprint_of, is_built_in, path_of
from mdpipe._readers.files import DataFile, Location
from mdpipe._readers.index import Index
from mdpipe._readers.packed import PackedStrings
from mdpipe._store import folder as folders
from mdpipe._store.claims import Claims
from mdpipe._store.file import MemoryFile
from mdpipe._store.fingerprint import CannotFingerprint, Fingerprinter, library_version
from mdpipe._store.held_files import HeldFiles, hash_of, stamp_of
from mdpipe._store.rows import Ids, RowStore

_DECODERS = ("mdpipe", "numpy", "pyarrow", "cv2", "PIL", "soundfile", "av")  # built-in ops import them late
# In debug mode the ops are hashed again after each task, for as long as that is cheap or has not cost much.
_CHEAP_S, _PATIENCE_S = 0.002, 1.0

logger = logging.getLogger("mdpipe")


class Link(NamedTuple):
    """An op that makes or changes the rows before a cache."""

    name: str
    op: Any
    stage: int  # -1 for an `EditOp`


@dataclass
class Identity:
    """In debug mode the ops run on the user's own objects, and what they do to those is no change."""

    fingerprint: str = ""
    latest: str = ""  # the hash as the ops have left it

    def __reduce__(self) -> Any:
        return Identity, ()


@dataclass(eq=False)
class Cache:
    chain: Sequence[Link]  # the source first
    columns: tuple[str, ...] | None  # those of the last pool's that are not projected away
    folder: str | None
    max_bytes: int | None
    memory: MemoryFile  # also serves for a folder, if the ops have no fingerprint
    about: str
    identity: Identity
    claims: Claims | None = field(default=None, init=False)
    _store: RowStore | None = field(default=None, init=False)
    _files: HeldFiles | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        source = self.source = self.chain[0].op
        counts = source.count_rows() if isinstance(source, SplitReaderOp) else [source.size]
        self.firsts = np.cumsum([0, *counts], dtype=np.int64)
        self.last = next(link for link in reversed(self.chain) if link.stage >= 0)
        self.epoch = -1
        self.started: set[int] = set()  # stages, in this process
        self._fingerprint = self._name = ""
        self._has_fingerprint, self._dear_s = True, 0.0
        self._said: set[str] = set()

    def ids(self, keys: NDArray[np.uint64]) -> Ids:
        """Each row's number in its source's data."""
        rows = keys[:, INDEX].astype(np.int64)
        if isinstance(self.source, IndexedOp):
            return rows
        splits = (keys[:, POSITION] >> np.uint64(ROW_BITS)).astype(np.int64)
        if (self.firsts[splits] + rows >= self.firsts[splits + 1]).any():
            raise Fatal("its source gave more rows than were counted; has a file changed?")
        return self.firsts[splits] + rows

    def stamps(self, keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Of each row's own file. A split source's files are in the fingerprint."""
        reader = getattr(self.source, "reader", None)
        if not isinstance(reader, IndexedReader) or type(reader).locate is IndexedReader.locate:
            return np.zeros(len(keys), np.uint64)
        paths = [path_of(reader, index) or "" for index in keys[:, INDEX].tolist()]
        stamps = {path: stamp_of(path) for path in set(paths)}
        return np.array([stamps[path] for path in paths], np.uint64)

    def _hash(self, files: HeldFiles | None) -> str:
        def packed(strings: PackedStrings) -> Any:
            if files and len(strings) and os.path.isfile(strings.take(np.arange(1))[0]):
                files.consider(map(os.fsdecode, strings.take(np.arange(len(strings)))))
            return vars(strings)

        describers: dict[type, Any] = {
            DataFile: lambda file: (file.path, file.size, file.version),
            Location: lambda location: location.path,
            Index: lambda index: None,
            PackedStrings: packed,
        }
        hasher = Fingerprinter(describers, files.consider if files else lambda texts: None)
        hashes = []
        for link in self.chain:
            try:
                hashes.append(hasher.of(_what_counts(link.op)))
            except CannotFingerprint as error:
                raise CannotFingerprint(f"{link.name} holds {error}") from None
        return hasher.of([hashes, self.columns, list(map(library_version, _DECODERS))]).hex()

    def open(self) -> None:
        """Take the fingerprint of the ops as they are now. The workers that fork later share the result."""
        files = None if self.folder is None else HeldFiles()
        try:
            found = self._hash(files)
            if found != self.identity.latest:
                self.identity.fingerprint = self.identity.latest = found
            self._fingerprint, self._has_fingerprint = self.identity.fingerprint, True
        except CannotFingerprint as error:
            self._fingerprint, self._has_fingerprint, files = secrets.token_hex(32), False, None
            where = "in memory, and not in the folder" if self.folder else "only until the workers restart"
            self.say(f"{error}, which has no fingerprint. So cache() keeps its rows {where}")
        self._files, self._store, self._name, self._dear_s = files, None, "", 0.0
        if files is None:
            self._store = RowStore(self.memory, int(self.firsts[-1]), hash_of(self._fingerprint))
            with contextlib.suppress(OSError):
                self.memory.take_over(hash_of(self._fingerprint))
        else:
            assert self.folder is not None
            files.settle(self.folder, self._fingerprint)
        self.claims = None if files is None else Claims()

    def begin_task(self, epoch: int, is_debug: bool) -> RowStore:
        if not self._fingerprint or (is_debug and epoch != self.epoch and self._has_fingerprint):
            self.open()
        self.epoch = epoch
        if self._files is not None and (name := f"{self._fingerprint} {self._files.total()}") != self._name:
            assert self.folder is not None
            path, size = os.path.join(self.folder, folders.own_name(name, "rows")), int(self.firsts[-1])
            file = folders.FolderFile(path, self.max_bytes, self.about)
            self.memory.set_stand_in(os.path.basename(path))
            self._name, self._store = name, RowStore(file, size, hash_of(name))
        return self.store

    @property
    def store(self) -> RowStore:
        assert self._store is not None
        return self._store

    @contextlib.contextmanager
    def computing(self, store: RowStore, runs_user_code: bool, is_debug: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.claims is not None:
                stack.enter_context(self.claims.computing(store))
            if self._files is not None and runs_user_code:
                stack.enter_context(self._files.watching())
            yield
        if is_debug and runs_user_code and self._has_fingerprint and self._dear_s < _PATIENCE_S:
            began = time.thread_time()
            with contextlib.suppress(CannotFingerprint):
                self.identity.latest = self._hash(None)
            self._dear_s = max(0.0, self._dear_s + time.thread_time() - began - _CHEAP_S)

    def report(self, store: RowStore) -> None:
        """Say why rows were not kept."""
        file, rest = store.file, "The rows that it lacks are made again in each epoch"
        where = f"The cache of {self.last.name} in " + ("memory" if file.is_trusted else str(self.folder))
        with contextlib.suppress(OSError):
            if store.fault is not None:
                self.say(f"{where} cannot be written: {store.fault.strerror}. {rest}")
            elif not file.is_full():
                return
            elif isinstance(file, folders.FolderFile) and file.is_disk_full():
                self.say(f"{where} has stopped growing, since the disk is nearly full. {rest}")
            elif self.max_bytes is None:
                self.say(f"{where} has filled its share of the memory budget. {rest}; a folder holds more")
            else:
                self.say(f"{where} has reached max_bytes={self.max_bytes:,}. {rest}", logging.INFO)

    def say(self, text: str, level: int = logging.WARNING) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.log(level, "%s", text)


def _what_counts(op: Any) -> Any:
    """All that an op's rows follow from. Order, shards and pools are no part of it."""
    if isinstance(op, EditOp):
        return "edit", op.old, op.new
    if isinstance(op, FilterOp):
        return "filter", op.predicate, op.inputs
    if isinstance(op, ItemsOp):
        return "items", op.columns, op.size, op.source, op.types, op.worker_init
    if not isinstance(op, IndexedOp | SplitReaderOp):
        return type(op).__name__, flatten(op.operations), op.inputs, op.outputs, op.worker_init
    reader = op.reader  # type: ignore[union-attr]
    own = None if is_built_in(reader) else fingerprint_of(reader)
    if isinstance(op, IndexedOp):
        return "indexed", op.columns, op.size, reader, own
    paths = dict.fromkeys(path_of(reader, split) or "" for split in range(reader.num_splits))
    return "splits", op.count_rows(), reader, own, list(map(stamp_of, paths))
