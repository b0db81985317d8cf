"""The files whose paths the ops hold, such as a vocabulary that is loaded on first use.

Their sizes and times are part of a folder cache's fingerprint. A log must not be, or no job would find the
rows of the last one. So when an op is seen to append to a file, a note beside the cache pins that file's
part at what it was.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mdpipe._store import folder as folders

_LIKE_A_PATH = re.compile(r"[^\n\0]{0,4000}(/[^\n\0/]{1,255}/?|\.\w{1,12})|[\w-]{2,255}")
_OF_A_MODEL = ("tokenizer.json", "tokenizer_config.json", "config.json")  # mark a folder for from_pretrained
_PIN = struct.Struct("<QQ")
_MAX_PINS = 256
_MAX_BARE_NAMES = 1000  # with neither a slash nor a suffix; more are a vocabulary

_appended: list[set[str]] = []
_hooked = False


def hash_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def stamp_of(path: str) -> int:
    """0 if it is no file. A copy that keeps the time of modification still changes the other time."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return 0
    times = status.st_mtime_ns, status.st_ctime_ns
    return hash_of(path, status.st_size, times) if stat.S_ISREG(status.st_mode) else 0


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _appended and event == "open" and arguments[2] & os.O_APPEND and not isinstance(arguments[0], int):
        _appended[-1].add(os.fsdecode(arguments[0]))


class HeldFiles:
    def __init__(self) -> None:
        self._found: dict[int, int] = {}  # stamps, by the hash of the path
        self._bare_names = 0
        self._notes = ""
        self._pins: dict[int, int] = {}
        self._total = 0

    def consider(self, texts: Iterable[str]) -> None:
        for text in texts:
            if len(text) < 4096 and (match := _LIKE_A_PATH.fullmatch(text)):
                self._bare_names += not match[1]
                if match[1] or self._bare_names <= _MAX_BARE_NAMES:
                    self._add(os.path.abspath(os.path.expanduser(text)))

    def _add(self, path: str) -> None:
        if stamp := stamp_of(path):
            self._found[hash_of(path)] = stamp
        elif os.path.isdir(path) and any(os.path.isfile(os.path.join(path, name)) for name in _OF_A_MODEL):
            with contextlib.suppress(OSError):
                for name in os.listdir(path):
                    if not name.startswith("mdpipe-") and os.path.isfile(member := os.path.join(path, name)):
                        self._add(member)

    def settle(self, folder: str, fingerprint: str) -> None:
        """Call it once all paths have been seen."""
        self._notes = os.path.join(folder, folders.own_name(fingerprint, "notes"))
        self._paths = np.fromiter(self._found, np.uint64, len(self._found))
        self._stamps = np.fromiter(self._found.values(), np.uint64, len(self._found))
        self._total, self._found = sum(self._found.values()), {}

    def _stamp(self, path: int) -> int:
        return int(self._stamps[self._paths == np.uint64(path)].sum())

    def total(self) -> int:
        """It changes with any of the files. Another job may pin one at any time."""
        with contextlib.suppress(OSError), open(folders.open_private(self._notes, os.O_RDONLY), "rb") as file:
            data = file.read(_PIN.size * _MAX_PINS)
            for path, stamp in _PIN.iter_unpack(data[: len(data) - len(data) % _PIN.size]):
                if path not in self._pins:
                    self._pins[path] = stamp
                    self._total += stamp - self._stamp(path)
        return self._total

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        global _hooked
        if not _hooked:
            _hooked = True
            sys.addaudithook(_on_event)
        _appended.append(set())
        try:
            yield
        finally:
            for path in {hash_of(os.path.abspath(each)) for each in _appended.pop()} - self._pins.keys():
                self._pin(path)

    def _pin(self, path: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with contextlib.suppress(OSError), open(folders.open_private(self._notes, flags), "ab", 0) as file:
            if (size := os.fstat(file.fileno()).st_size) < _PIN.size * _MAX_PINS:
                file.write(bytes(-size % _PIN.size) + _PIN.pack(path, self._stamp(path)))
