"""The regular files of a tar archive: ustar, GNU or pax. `tarfile` takes several times as long over each."""

from __future__ import annotations

import functools
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO

BLOCK_BYTES = 512
MAX_MEMBER_BYTES = 2**31
_MAX_EXTENSION_BYTES = 2**20
_STEP_BYTES = 2**20
_SEEK_FROM_BYTES = 2**13  # A seek costs more than reading what is buffered.

_ZEROS = bytes(BLOCK_BYTES)
_REGULAR = frozenset(b"0\x007")
_WITHOUT_DATA = frozenset(b"123456")  # links, devices, folders and pipes, whatever size they state
_EXTENSIONS = frozenset(b"xXL")  # pax records, as POSIX and as Solaris mark them, and GNU's long name
_LONG_NAME, _SPARSE = b"LS"
PAX_MATTERS = re.compile(rb" (?:path=|size=|GNU\.sparse)").search
_ADLER_MODULUS = 65521

Member = tuple[bytes, bytes | None, int]
"""Its name, its content if that was read, and the offset at which the next header lies."""


class Damaged(ValueError):
    def __init__(self, offset: int, what: str) -> None:
        super().__init__(offset, what)

    def __str__(self) -> str:
        return f"at byte {self.args[0]}, {self.args[1]}"


def padded(size: int) -> int:
    return size + -size % BLOCK_BYTES


@functools.lru_cache(maxsize=4096)
def _number(field: bytes) -> int:
    """Octal digits, or base 256 after a first byte of 0x80. It is negative if the field holds neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    return -1 if digits.strip(b"01234567") else int(digits or b"0", 8)


@functools.lru_cache(maxsize=4096)
def _adler_of(checksum: bytes) -> int:
    """The low half of Adler-32 is the sum of the bytes plus one, and is much faster than `sum`."""
    stated = _number(checksum)
    return -1 if stated < 256 else (stated - 256 + sum(checksum) + 1) % _ADLER_MODULUS


def is_header(block: bytes) -> bool:
    """Whether its checksum is right: the sum of its bytes, with the checksum itself counted as spaces."""
    if len(block) != BLOCK_BYTES or block == _ZEROS:
        return False
    if _adler_of(block[148:156]) == zlib.adler32(block) & 0xFFFF:
        return True
    signed = sum(memoryview(block[:148] + block[156:]).cast("b"))  # as some old programs add them
    return _number(block[148:156]) == signed + 256 > 0


def _pax(data: bytes, offset: int) -> dict[bytes, bytes]:
    """Each record is "LENGTH KEY=VALUE\\n", and its length counts all of it."""
    records, start = {}, 0
    while start < len(data) and data[start]:
        digits = data[start : start + 12].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if not equals or end > len(data) or not value.endswith(b"\n"):
            raise Damaged(offset, "a pax header is malformed")
        records[key], start = value[:-1], end
    return records


def _discard(stream: IO[bytes], size: int) -> bool:
    while size and (got := len(stream.read(min(size, _STEP_BYTES)))):
        size -= got
    return not size


def members(
    stream: IO[bytes], offset: int = 0, largest: int = MAX_MEMBER_BYTES, size: int | None = None
) -> Iterator[Member]:
    """The regular files from here on. `offset` is where the stream stands in the archive, at a header.

    Content of over `largest` bytes is passed over, and by a seek if the archive's `size` is given.
    Blocks of zeros end nothing, so joined archives are read whole.
    """
    read = stream.read
    extended: dict[bytes, bytes] = {}
    is_extension = False  # the last header, so a member must follow
    while header := read(BLOCK_BYTES):
        if not is_header(header) or (length := _number(header[124:136])) < 0:
            if not is_extension and header == _ZEROS[: len(header)]:
                offset += len(header)
                continue
            raise Damaged(
                offset, "it ends inside a header" if len(header) < 512 else "there is no tar header"
            )
        kind, start = header[156], offset
        if is_extension := kind in _EXTENSIONS:
            if length > _MAX_EXTENSION_BYTES:
                raise Damaged(start, f"an extended header has {length} bytes; the limit is 1 MiB")
            if len(text := read(left := length + -length % BLOCK_BYTES)) < left:
                raise Damaged(start, "it ends inside a header")
            offset += BLOCK_BYTES + left
            text = text[:length]
            if kind == _LONG_NAME:
                extended[b"path"] = text.partition(b"\0")[0]
            elif PAX_MATTERS(text):  # Most hold only times.
                extended |= _pax(text, start)
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if extended:
            name, stated = extended.get(b"path") or name, extended.get(b"size") or b"%d" % length
            if not stated.isdigit() or len(stated) > 20:
                raise Damaged(start, "a pax header is malformed")
            if any(key.startswith(b"GNU.sparse") for key in extended):
                kind = _SPARSE
            length, extended = int(stated), {}
        if kind == _SPARSE:
            raise Damaged(start, f"{shown(name)} is a sparse file; make the archive without tar's --sparse")
        is_regular = kind in _REGULAR and not name.endswith(b"/")
        if kind in _WITHOUT_DATA:
            length = 0
        content, left = None, length + -length % BLOCK_BYTES
        offset += BLOCK_BYTES + left
        if is_regular and length <= largest:
            content = read(length)
            is_whole = len(content) + len(read(left - length)) == left
        elif left < _SEEK_FROM_BYTES:
            is_whole = len(read(left)) == left
        elif size is None:
            is_whole = _discard(stream, left)
        elif is_whole := offset <= size:
            stream.seek(left, os.SEEK_CUR)
        if not is_whole:
            raise Damaged(start, f"it ends inside {shown(name)}, which should have {length} bytes")
        if is_regular:
            yield name, content, offset
    if is_extension:
        raise Damaged(offset, "it ends after an extended header")


def shown(name: bytes) -> str:
    return repr(name.decode(errors="replace")[:200])
