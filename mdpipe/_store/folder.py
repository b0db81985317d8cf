"""A cache's files in a folder: their names, who may use them, and listing and deleting them."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import json
import os
import re
import stat
import struct
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from mdpipe._store.file import HEADER_BYTES, StoreFile, write_at
from mdpipe._util.files import user_cache

VERSION = 1
_MAGIC = b"mdpipe-c"
_HEADER = struct.Struct("<8sIII")  # the magic, the version, and the size and CRC of the JSON that follows
_NAME = re.compile(r"mdpipe-[0-9a-f]{32}\.(rows|blobs|notes)")
BLOB_NAME = re.compile(r"[0-9a-f]{40}\.blob")
USAGE_NAME = "usage.mdpipe"
_KEPT_FREE_BYTES = 1 << 30
_KEPT_FREE_SHARE = 0.05


def default_folder() -> str:
    return user_cache("rows")


def own_name(fingerprint: str, kind: str) -> str:
    """Each user, and each version of the format, has files of its own."""
    digest = hashlib.sha256(f"{VERSION} {os.geteuid()} {fingerprint}".encode()).hexdigest()
    return f"mdpipe-{digest[:32]}.{kind}"


def is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def open_private(path: str, flags: int) -> int:
    """Not a file that someone else has put there, or could change, nor a link to another one."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or not is_private(status):
        os.close(fd)
        raise PermissionError(errno.EACCES, "it is another user's, or others can write to it", path)
    return fd


def spare_bytes(fd: int) -> int:
    """A cache leaves the end of the disk to files that matter, such as checkpoints."""
    disk = os.fstatvfs(fd)
    if not disk.f_blocks:  # it does not tell
        return 2**62
    kept = min(_KEPT_FREE_BYTES, int(_KEPT_FREE_SHARE * disk.f_blocks * disk.f_frsize))
    return disk.f_bavail * disk.f_frsize - kept


class FolderFile(StoreFile):
    """The header is only for listing: each row proves by itself that it is whole, and whose it is."""

    def __init__(self, path: str, max_bytes: int | None, about: str) -> None:
        self.path = path
        self._max_bytes = 2**62 if max_bytes is None else max_bytes
        text = json.dumps({"about": about[:300]}).encode()
        self._header = _HEADER.pack(_MAGIC, VERSION, len(text), zlib.crc32(text)) + text
        self._refused = 0

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        fd = open_private(self.path, os.O_RDWR | os.O_CREAT)
        with contextlib.suppress(OSError):  # on a full disk, the rows that are there still serve
            if _described(fd) is None:
                write_at(fd, self._header, 0)
            os.utime(fd)
        return fd

    def opened(self) -> io.FileIO:
        """After it has been cleared, everyone goes on in a new file."""
        if self._file is not None and not os.fstat(self._file.fileno()).st_nlink:
            self._file = None
        return super().opened()

    def room(self) -> int:
        return min(self._max_bytes - self.used_bytes(), spare_bytes(self.fd))

    def is_disk_full(self) -> bool:
        return spare_bytes(self.fd) < self._max_bytes - self.used_bytes()

    def refuse(self, nbytes: int) -> None:
        self._refused = nbytes

    def is_full(self) -> bool:
        return self.room() < max(1, self._refused)


def _described(fd: int) -> str | None:
    """What it caches. None if the header is damaged."""
    data = os.pread(fd, HEADER_BYTES, 0)
    try:
        magic, version, size, crc = _HEADER.unpack_from(data)
        text = data[_HEADER.size : _HEADER.size + size]
        if magic != _MAGIC or zlib.crc32(text) != crc:
            return None
        if version != VERSION:
            return f"in version {version} of the format, and this mdpipe reads {VERSION}"
        return str(json.loads(text)["about"])
    except (struct.error, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


class Entry(NamedTuple):
    path: str
    nbytes: int
    used_at: float
    about: str


def blob_files(path: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(path) as found:
        parts = [each for each in found if each.is_dir(follow_symlinks=False) and len(each.name) == 2]
    for part in parts:
        with os.scandir(part) as found:
            yield from (e for e in found if BLOB_NAME.fullmatch(e.name) and e.is_file(follow_symlinks=False))


def _entry(found: os.DirEntry[str]) -> Entry | None:
    status = found.stat(follow_symlinks=False)
    if status.st_uid != os.geteuid():
        return None
    if found.name.endswith(".blobs") and stat.S_ISDIR(status.st_mode):
        blobs = [each.stat() for each in blob_files(found.path)]
        latest = max((each.st_mtime for each in blobs), default=status.st_mtime)
        nbytes = sum(each.st_blocks * 512 for each in blobs)
        return Entry(found.path, nbytes, latest, f"{len(blobs):,} pieces of remote files")
    if found.name.endswith(".blobs") or not stat.S_ISREG(status.st_mode):
        return None
    if found.name.endswith(".notes"):
        return Entry(found.path, status.st_blocks * 512, status.st_mtime, "which files some ops append to")
    with open(found.path, "rb", buffering=0) as file:
        described = _described(file.fileno())
    about = "its header is damaged" if described is None else described
    return Entry(found.path, status.st_blocks * 512, status.st_mtime, about)


def entries(folder: str) -> list[Entry]:
    """This user's caches in a folder, the longest unused first."""
    listed = []
    with os.scandir(folder) as found:
        for each in found:
            with contextlib.suppress(FileNotFoundError):
                if _NAME.fullmatch(each.name) and (entry := _entry(each)):
                    listed.append(entry)
    return sorted(listed, key=lambda entry: entry.used_at)


def delete(entry: Entry) -> None:
    """Whatever else has been put among its files stays, with the folders that hold it."""
    with contextlib.suppress(FileNotFoundError):
        if not entry.path.endswith(".blobs"):
            os.unlink(entry.path)
            return
        for path in [*(each.path for each in blob_files(entry.path)), os.path.join(entry.path, USAGE_NAME)]:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        for part in [*(f"{number:02x}" for number in range(256)), ""]:
            with contextlib.suppress(OSError):
                os.rmdir(os.path.join(entry.path, part))


def temporary_file(holder: object) -> tuple[int, str]:
    """For a system on which another process cannot open a file without a name.

    It is deleted with its holder. What a killed job has left is deleted by the next one.
    """
    import psutil

    folder, mine = user_cache("memory"), os.getpid()
    os.makedirs(folder, 0o700, exist_ok=True)

    def remove(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.getpid() == mine:
                os.unlink(path)

    for name in os.listdir(folder):
        if (left := re.fullmatch(r"mdpipe-(\d+)-\w+\.rows", name)) and not psutil.pid_exists(int(left[1])):
            remove(os.path.join(folder, name))
    fd, path = tempfile.mkstemp(".rows", f"mdpipe-{mine}-", folder)
    weakref.finalize(holder, remove, path)
    return fd, path
