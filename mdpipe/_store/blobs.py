"""Bytes by key in a folder, a file each. A file that is unfinished or damaged is a miss, and is rewritten."""

from __future__ import annotations

import errno
import hashlib
import os
import struct
import zlib

from mdpipe._store import folder as folders
from mdpipe._store.file import StoreFile, write_at

_HEADER = struct.Struct("<8sII")  # the magic, the version, and the CRC of the key and the bytes
_MAGIC = b"mdpipe-b"
_COUNT = struct.Struct("<Qq")  # the bytes, and their negation as a check
_PAGE_BYTES = 4096


class _Usage(StoreFile):
    """The count of the bytes that the blobs take. If it is lost, they are counted again."""

    def __init__(self, folder: str, max_bytes: int | None) -> None:
        self._folder = folder
        self._max_bytes = 2**62 if max_bytes is None else max_bytes

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self._folder), 0o700, exist_ok=True)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        if not folders.is_private(os.lstat(self._folder)):
            raise PermissionError(errno.EACCES, "it is another user's, or others can write to it")
        return folders.open_private(os.path.join(self._folder, folders.USAGE_NAME), os.O_RDWR | os.O_CREAT)

    def used_bytes(self) -> int:
        used, check = _COUNT.unpack(os.pread(self.fd, _COUNT.size, 0).ljust(_COUNT.size, b"\1"))
        if used != -check:
            used = sum(_charge(each.stat().st_size) for each in folders.blob_files(self._folder))
            write_at(self.fd, _COUNT.pack(used, -used), 0)
        return int(used)

    def room(self) -> int:
        return min(self._max_bytes - self.used_bytes(), folders.spare_bytes(self.fd))

    def refuse(self, nbytes: int) -> None:
        return

    def is_full(self) -> bool:
        return self.room() < _PAGE_BYTES

    def take(self, nbytes: int) -> bool:
        with self.turn() as fd:
            if not os.fstat(fd).st_nlink:  # the folder has been cleared
                raise FileNotFoundError
            if nbytes > max(0, self.room()):
                return False
            used = max(0, self.used_bytes() + nbytes)
            write_at(fd, _COUNT.pack(used, -used), 0)
            return True


def _charge(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


class BlobStore:
    """Any thread of any process may use it. No fault of the disk is raised: it only makes a miss."""

    def __init__(self, folder: str, max_bytes: int | None = None) -> None:
        self._folder = os.path.join(folder, folders.own_name("blobs", "blobs"))
        self._max_bytes = max_bytes
        self._usage = _Usage(self._folder, max_bytes)

    def _path(self, key: bytes) -> str:
        digest = hashlib.sha256(key).hexdigest()
        return os.path.join(self._folder, digest[:2], f"{digest[2:42]}.blob")

    @staticmethod
    def _header(key: bytes, data: bytes) -> bytes:
        return _HEADER.pack(_MAGIC, folders.VERSION, zlib.crc32(data, zlib.crc32(key)))

    def get(self, key: str) -> bytes | None:
        name = key.encode(errors="surrogatepass")
        try:
            with open(folders.open_private(self._path(name), os.O_RDONLY), "rb", buffering=0) as file:
                header, data = file.read(_HEADER.size), file.readall()
        except OSError:
            return None
        return data if header == self._header(name, data) else None

    def put(self, key: str, data: bytes) -> bool:
        """Whether it was kept. A key must always be given the same bytes."""
        name = key.encode(errors="surrogatepass")
        path, size = self._path(name), _HEADER.size + len(data)
        try:
            before = os.lstat(path).st_size if os.path.lexists(path) else 0
            if not self._take(_charge(size) - _charge(before)):
                return False
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with open(folders.open_private(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
                file.writelines([self._header(name, data), data])
                file.truncate()
        except OSError:
            return False
        return True

    def _take(self, nbytes: int) -> bool:
        try:
            return self._usage.take(nbytes)
        except FileNotFoundError:
            self._usage = _Usage(self._folder, self._max_bytes)
            return self._usage.take(nbytes)
