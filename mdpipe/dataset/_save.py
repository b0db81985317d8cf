"""`Dataset.save`: one epoch as a folder of shards, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import importlib
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from mdpipe._readers.files import absolute
from mdpipe._util.checks import check_bool, check_choice, check_int
from mdpipe._util.progress import progress

Row = tuple[Any, ...]
NamedRow = tuple[tuple[str, ...], Row]
Writer = Callable[[BinaryIO, tuple[str, ...], list[Row], int], None]
"""Writes a shard, given the columns, its rows and the number of the first."""

_MODULES = {"parquet": "_save_arrow", "arrow": "_save_arrow", "tar": "_save_tar"}
_SHARD_NAME = re.compile(r"\.?part-\d{6}\.(parquet|arrow|tar)(\.mdindex)?$")
_MAX_SHARDS = 10**6  # so that the names sort in order
_IN_FLIGHT_BYTES = 2**28
_VALUE_BYTES = 128  # what Python takes to hold any value
_TAR_VALUE_BYTES = 1024  # a header, and padding


def _nbytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(_nbytes(each) + 32 for each in (value.values() if isinstance(value, dict) else value))
    return sys.getsizeof(value)


def _shards(
    rows: Iterable[NamedRow], shard_bytes: int, value_bytes: int, count: Callable[[int], Any]
) -> Iterator[tuple[tuple[str, ...], list[Row], int]]:
    columns: tuple[str, ...] | None = None
    shard: list[Row] = []
    first = size = 0
    for names, row in rows:
        if names != (columns := columns or names):
            raise ValueError(f"row {first + len(shard)} has the columns {list(names)}, not {list(columns)}")
        shard.append(row)
        count(1)
        size += sum(map(_nbytes, row)) + value_bytes * len(row)
        if size >= shard_bytes:
            yield columns, shard, first
            shard, first, size = [], first + len(shard), 0
    if columns is None:
        raise ValueError("this dataset has no rows to save")
    if shard:
        yield columns, shard, first


def _check_free(target: str, overwrite: bool) -> None:
    if not os.path.lexists(target):
        return
    if not os.path.isdir(target):
        raise FileExistsError(f"{target} is a file, and save makes a folder of shards")
    if os.path.ismount(target):
        raise ValueError(f"{target} is a mount point, which cannot be replaced; save to a folder inside it")
    names = sorted(os.listdir(target))
    ours = [name for name in names if _SHARD_NAME.match(name)]
    if others := [name for name in names if name not in ours and name != ".DS_Store"]:
        raise FileExistsError(f"{target} holds {others[0]!r}, which save did not write; choose a new folder")
    if ours and not overwrite:
        raise FileExistsError(f"{target} holds shards already; pass overwrite=True to replace them")


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _staging(target: str) -> Iterator[str]:
    """A hidden folder beside the target. It is locked, so that a later save can tell if it was abandoned."""
    parent, name = os.path.split(target)
    os.makedirs(parent, exist_ok=True)
    prefix = os.path.join(parent, f".{name}.mdpipe-")
    for abandoned in glob.glob(f"{glob.escape(prefix)}*.partial"):
        with contextlib.suppress(OSError), _opened(abandoned) as descriptor:
            if os.listdir(abandoned):  # An empty one may be about to be locked.
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(abandoned)
    os.mkdir(folder := f"{prefix}{os.urandom(8).hex()}.partial")
    try:
        with _opened(folder) as descriptor:
            with contextlib.suppress(OSError):  # a file system with no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(folder: str, target: str) -> None:
    """No portable call swaps two folders, so the old one first steps aside."""
    old = folder.removesuffix(".partial") + ".old"
    with _opened(folder) as descriptor:
        os.fsync(descriptor)
    try:
        with contextlib.suppress(FileNotFoundError):
            os.rename(target, old)
        os.rename(folder, target)
    finally:
        if os.path.exists(old) and not os.path.exists(target):
            os.rename(old, target)
    shutil.rmtree(old, ignore_errors=True)


def _write(path: str, writer: Writer, *shard: Any) -> None:
    with open(path, "xb") as file:
        writer(file, *shard)
        file.flush()
        os.fsync(file.fileno())


def save(
    start: Callable[[], Any], length: int | None, path: Any, format: Any, shard_bytes: Any, overwrite: Any
) -> list[str]:
    """`start` gives an iterator of named rows, which is also a context manager."""
    if isinstance(path, str) and "://" in path:
        raise ValueError(
            "save writes to a local or mounted folder, and not to a URL; upload the shards after"
        )
    given = absolute("path", path)
    suffix, target = os.path.splitext(given)[1][1:].lower(), os.path.realpath(given)
    if format is None and suffix in ("mindrecord", "tfrecord", "gz", "tgz", "csv", "jsonl", "json"):
        raise ValueError(f"save writes {', '.join(_MODULES)}, and not {suffix}")
    format = check_choice("format", format or (suffix if suffix in _MODULES else "parquet"), _MODULES)
    shard_bytes = check_int("shard_bytes", shard_bytes, 1, 2**40)
    _check_free(target, check_bool("overwrite", overwrite))
    writer = getattr(importlib.import_module(f"mdpipe.dataset.{_MODULES[format]}"), f"write_{format}")
    value_bytes = _TAR_VALUE_BYTES if format == "tar" else _VALUE_BYTES
    threads = max(1, min(_IN_FLIGHT_BYTES // shard_bytes, os.cpu_count() or 1, 8))
    names: list[str] = []
    pending: deque[Future[None]] = deque()
    with start() as rows, _staging(target) as folder:  # The workers start first, and so inherit no lock.
        with ThreadPoolExecutor(threads, "mdpipe-save") as pool, progress("saving", length, " rows") as bar:
            for shard in _shards(rows, shard_bytes, value_bytes, bar.update):
                if len(names) == _MAX_SHARDS:
                    raise ValueError(f"this would take over {_MAX_SHARDS:,} shards; raise shard_bytes")
                while pending and (len(pending) == threads or pending[0].done()):
                    pending.popleft().result()
                names.append(f"part-{len(names):06}.{format}")
                pending.append(pool.submit(_write, os.path.join(folder, names[-1]), writer, *shard))
            for future in pending:
                future.result()
        _check_free(target, overwrite)
        _publish(folder, target)
    return [os.path.join(given, name) for name in names]
