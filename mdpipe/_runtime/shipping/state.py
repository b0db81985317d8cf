"""The trainer's state at one moment, as it goes to a template."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class ModuleFile(NamedTuple):
    """The file that a module was loaded from."""

    path: str
    stamp: tuple[int, int] | None  # None: it no longer holds the code that was loaded
    recent: bool  # it was written after the trainer started, so perhaps after the import


def stamp_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class Snapshot(NamedTuple):
    pid: int
    folder: str | None  # None: it has been deleted
    paths: list[str]
    argv: list[str]
    environment: dict[str, str]
    modules: dict[str, bytes]  # each one's described variables, pickled
    sources: dict[str, ModuleFile]
    switches: dict[str, Any]
    warning_filters: list[tuple[Any, ...]]
    log_levels: dict[str, int]
    log_disabled: int
    log_handlers: set[tuple[str, str, str]]
    descriptors: dict[int, tuple[int, int]]  # the device and inode of each open file
