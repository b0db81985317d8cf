"""A tar shard as WebDataset's samples: runs of members whose names agree up to the first dot."""

from __future__ import annotations

import contextlib
import io
import logging
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mdpipe._readers import tar
from mdpipe._readers.files import DataFile, decompressed
from mdpipe._readers.index import beside

KEY = "__key__"

_METADATA = re.compile(r"__[^/]*__($|/)")
_log = logging.getLogger("mdpipe")


class Sample(NamedTuple):
    fields: dict[str, bytes | None]
    """With the key. Content that was not read is None."""
    end: int
    """The offset after its last member."""
    repeated: str | None
    """A field that it has twice."""


def name_of(file: DataFile) -> str:
    return (file.path.partition("?")[0] if file.remote else file.path).rpartition("/")[2]


def key_and_field(name: bytes) -> tuple[str, str] | None:
    path = name.decode("utf-8", "surrogateescape")
    start = path.rfind("/") + 1
    dot = path.find(".", start)
    # A hidden file is no sample's: macOS puts `._a.jpg` beside each `a.jpg`.
    if dot <= start or (path.startswith("__") and _METADATA.match(path)):
        return None
    return path[:dot], path[dot + 1 :].lower()


def samples_of(members: Iterable[tar.Member]) -> Iterator[Sample]:
    key, end, repeated = None, 0, None
    fields: dict[str, bytes | None] = {}
    for name, content, after in members:
        if (parts := key_and_field(name)) is None:
            continue
        if parts[0] != key:
            if key is not None:
                yield Sample(fields, end, repeated)
            key, repeated = parts[0], None
            fields = {KEY: key.encode("utf-8", "surrogateescape")}
        if parts[1] in fields:
            repeated = parts[1]
        fields[parts[1]], end = content, after
    if key is not None:
        yield Sample(fields, end, repeated)


@contextlib.contextmanager
def explained(file: DataFile) -> Iterator[None]:
    """Each decompressor has its own errors, and none names the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or file.path in str(error):
            raise
        file.check()
        raise ValueError(f"{file.path} is truncated, damaged or not a tar archive: {error}") from error


@contextlib.contextmanager
def opened(file: DataFile, largest: int) -> Iterator[tuple[Iterator[tar.Member], bool]]:
    """The members from the start of a shard, and whether it is compressed."""
    with explained(file), file.open() as raw:
        is_plain = tar.is_header(raw.read(tar.BLOCK_BYTES))  # A first name may begin as bzip2 does.
        raw.seek(0)
        with raw if is_plain else decompressed(raw) as stream:
            yield tar.members(stream, 0, largest, file.size if stream is raw else None), stream is not raw


def index_entry(file: DataFile, bounds: Sequence[int], compressed: bool) -> Any:
    """What the index keeps of a shard whose samples were all seen. A compressed one has only a count."""
    if not compressed and bounds[-1] == file.size:
        _log.warning("%s lacks the zeros that end a tar archive, so it may have been cut short", file.path)
    return len(bounds) - 1 if compressed else bounds


def scan(file: DataFile) -> Any:
    with opened(file, -1) as (members, compressed):
        bounds = array("q", [0])
        bounds.extend(sample.end for sample in samples_of(members))
    file.check()
    return index_entry(file, bounds, compressed)


def _dali_members(lines: list[bytes]) -> Iterator[tar.Member]:
    for line in lines:
        words = line.split(b" ")
        for start in range(0, len(words), 4):
            _, offset, size, name = words[start : start + 4]
            yield name, None, int(offset) + tar.padded(int(size))


def _dali_bounds(file: DataFile, text: bytes) -> list[int]:
    """Its samples are grouped again, since DALI keeps some files that WebDataset passes over."""
    first, *lines = text.splitlines()
    if int(first.split()[1]) != len(lines):
        raise ValueError("its count is wrong")
    bounds, last = [0], None
    for last in samples_of(_dali_members(lines)):
        if not bounds[-1] < last.end <= file.size:
            raise ValueError("its offsets do not fit")
        bounds.append(last.end)
    if last is None:
        raise ValueError("it lists no sample")
    with file.open() as stream:
        stream.seek(bounds[-2])
        found = next(samples_of(tar.members(stream, bounds[-2], -1, file.size)), None)
        if found != last or stream.tell() < file.size:
            raise ValueError("the shard ends with another sample")
    return bounds


def from_dali(file: DataFile) -> list[int] | None:
    """The bounds in the `.idx` file that DALI's wds2idx wrote. Before version 1.2 it held no names."""
    name = name_of(file)
    for index_name in dict.fromkeys([f"{name.partition('.')[0]}.idx", f"{name}.idx"]):
        if (text := beside(file, index_name)) and text.startswith(b"v1.2 "):
            try:
                return _dali_bounds(file, text)
            except (ValueError, IndexError) as error:
                _log.warning("%s does not describe %s (%s), so it is not used", index_name, file.path, error)
    return None


def members_in(data: bytes, offset: int) -> Iterator[tar.Member]:
    return tar.members(io.BytesIO(data), offset)
