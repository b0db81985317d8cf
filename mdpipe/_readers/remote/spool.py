"""Copies of objects from a server that has no ranges, in temporary files that have no name."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

from mdpipe._readers.remote.store import Failed, Fault, per_process

_MAX_COPIES = 128
_SHARE_OF_FREE_DISK = 0.25


@dataclass
class _Copy:
    size: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    file: IO[bytes] | None = None  # closed when its last reader lets go

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()


def _make_room(copies: dict[tuple[str, str], _Copy]) -> None:
    room = shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_FREE_DISK
    for place, (name, copy) in enumerate(reversed(copies.copy().items())):
        room -= copy.size
        if place and (room < 0 or place >= _MAX_COPIES):
            copies.pop(name, None)


def read(
    name: tuple[str, str], size: int, download: Callable[[], Iterator[bytes]], start: int, stop: int
) -> bytes:
    copies: dict[tuple[str, str], _Copy] = per_process("copies", dict)
    copy = copies.setdefault(name, _Copy(size))
    with copy.lock:
        if copy.file is None:
            _make_room(copies)
            made = _Copy(size)
            made.file = tempfile.TemporaryFile()  # noqa: SIM115
            made.file.writelines(download())
            made.file.flush()
            if made.file.tell() != size:
                raise Failed(Fault.PASSING, f"it gave {made.file.tell()} of its {size} bytes")
            copy.file, made.file = made.file, None
    return os.pread(copy.file.fileno(), stop - start, start)
