"""Finding and opening data files, and noticing when one has changed since its dataset was made."""

from __future__ import annotations

import glob
import hashlib
import itertools
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO, ClassVar, NamedTuple, TypeVar
from urllib.parse import unquote

from mdpipe._readers.remote.errors import RemoteError as RemoteError
from mdpipe._util.urls import is_url, parted
from mdpipe._util.urls import shown as shown

T = TypeVar("T")
U = TypeVar("U")

Path = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
# What Hugging Face's tools write beside a dataset's parts.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SAMPLE_BYTES = 4096
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n(ext-.*\n)*oid sha256:")
_LFS_POINTER_BYTES = 30, 1024
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")


def is_litter(name: str) -> bool:
    """Whether a folder entry is hidden, or was left there by a file manager."""
    return name.startswith(".") or name.lower() in _LITTER


def is_data(name: str) -> bool:
    # Spark and Hive keep their own records under names that begin with an underscore.
    return not is_litter(name) and not name.startswith("_")


def is_remote(value: Any) -> bool:
    return is_url(value) and not value.startswith("file:///")


def _local(value: Path) -> str:
    path = os.fsdecode(value)
    return unquote(path.removeprefix("file://")) if path.startswith("file:///") else os.path.expanduser(path)


def absolute(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {shown(value)!r}")
    if re.match(r"(s3|gs|https?|hf):/[^/]", os.fsdecode(value)):
        raise ValueError(f"{name} is a URL that has lost a slash; give it as a str, and not as a Path")
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty")
    return os.path.abspath(_local(value))


def existing(name: str, value: Any) -> str:
    path = absolute(name, value)
    if not os.path.exists(path):
        raise ValueError(f"{name} does not exist: {path}")
    return path


def digest(*parts: object) -> str:
    """A short hash of buffers, and of other values by their repr."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes | memoryview) else ascii(part).encode())
        total.update(b"\0")
    return total.hexdigest()[:32]


@dataclass(frozen=True)
class DataFile:
    """A regular file as it was when the dataset was made."""

    path: str
    size: int
    modified_ns: int
    host: str

    remote: ClassVar[bool] = False

    @classmethod
    def at(cls, path: str) -> DataFile:
        try:
            status = os.stat(path)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file")
        if not os.access(path, os.R_OK):
            raise ValueError(f"{path} cannot be read: permission denied")
        if not status.st_size:
            raise ValueError(f"{path} is empty")
        refuse_pointer(file := cls(path, status.st_size, status.st_mtime_ns, os.uname().nodename))
        return file

    def check(self) -> None:
        status = os.stat(self.path)
        if status.st_size != self.size:
            sizes = f"it had {self.size} bytes and now has {status.st_size}"
            raise OSError(f"{self.path} has changed since the dataset was made: {sizes}")
        # Another machine may hold its own copy, with its own times.
        if status.st_mtime_ns != self.modified_ns and os.uname().nodename == self.host:
            raise OSError(f"{self.path} has changed since the dataset was made")

    @property
    def version(self) -> str:
        """What changes when the file is written again."""
        return str(self.modified_ns)

    def read(self, start: int, stop: int) -> bytes:
        """These bytes, cut short only by the end of the file. Any thread may call it."""
        with self.open() as file:
            file.seek(start)
            data = file.read(max(0, min(stop, self.size) - start))
        self.check()
        return data

    def beside(self, name: str) -> DataFile | None:
        """The file of this name in the same folder, unless it is missing or empty."""
        path = os.path.join(os.path.dirname(self.path), name)
        return DataFile.at(path) if os.path.isfile(path) and os.path.getsize(path) else None

    def open(self, stop: int | None = None) -> BinaryIO:
        """Seekable and buffered. A remote file is read ahead, but not past `stop`."""
        self.check()
        # Opened by descriptor, so that xopen sees no name and goes by the content.
        return open(os.open(self.path, os.O_RDONLY), "rb")

    def identity(self) -> str:
        """Covers the name, the size and both ends of the content, but not the folder."""
        with self.open() as file:
            head = file.read(_SAMPLE_BYTES)
            file.seek(max(0, self.size - _SAMPLE_BYTES))
            return digest(os.path.basename(self.path), self.size, head, file.read())


def refuse_pointer(file: DataFile) -> None:
    if _LFS_POINTER_BYTES[0] < file.size < _LFS_POINTER_BYTES[1] and _LFS_POINTER.match(
        file.read(0, file.size)
    ):
        raise ValueError(f"{file.path} is a Git LFS pointer, not the data; run `git lfs pull`")


def read_ranges(ranges: Iterable[tuple[DataFile, int, int]]) -> Iterator[bytes]:
    """The bytes of each (file, start, stop), in order. Remote ones are fetched ahead, many at once."""
    remaining = iter(ranges)
    for file, start, stop in remaining:
        if file.remote:
            from mdpipe._readers.remote.overlap import overlapped

            rest = itertools.chain([(file, start, stop)], remaining)
            yield from overlapped((end - at, partial(each.read, at, end)) for each, at, end in rest)
        else:
            yield file.read(start, stop)


def for_each(call: Callable[[T], U], items: Sequence[T], files: Iterable[DataFile]) -> list[U]:
    """`map`, with many calls at once if any of the files that they read is remote."""
    if not any(file.remote for file in files):
        return list(map(call, items))
    from mdpipe._readers.remote.overlap import each

    return list(each(call, items))


@dataclass(frozen=True)
class Location:
    """Where a file or a folder may be."""

    path: str

    remote: ClassVar[bool] = False

    def __truediv__(self, name: str) -> Location:
        return Location(os.path.join(self.path, name))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(os.path.dirname(self.path))

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def entries(self) -> tuple[list[str], list[str]]:
        """The sorted names of the folders and of the files in this folder."""
        with os.scandir(self.path) as found:
            kinds = sorted((entry.name, entry.is_dir()) for entry in found)
        return [name for name, is_folder in kinds if is_folder], [name for name, is_ in kinds if not is_]

    def read(self) -> bytes:
        """The whole file, or FileNotFoundError."""
        with open(self.path, "rb") as file:
            return file.read()

    def file(self) -> DataFile:
        return DataFile.at(self.path)


def locate(name: str, value: Any, storage_options: StorageOptions = None) -> Location:
    """The file or folder, which must exist, that the argument called `name` gives by path or URL."""
    if not is_remote(value):
        return Location(existing(name, value))
    from mdpipe._readers.remote.finding import Finder

    return Finder(storage_options).existing(name, value)


def decompressed(raw: BinaryIO) -> BinaryIO:
    """The content of a gzip, bzip2, xz or Zstandard file from `DataFile.open`; for any other, `raw` itself.

    Each decompressor raises its own classes of error at damaged data.
    """
    from xopen import xopen

    if _TEXT_LIKE_BZIP2.match(raw.peek(10)):  # type: ignore[attr-defined]  # xopen looks at three letters
        return raw
    return xopen(raw, "rb", threads=0)  # With threads, it would start threads or other programs.


def warn_passed_over(paths: list[str], reason: str) -> None:
    if paths:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        logging.getLogger("mdpipe").warning("passed over %s%s: %s", ", ".join(paths[:3]), more, reason)


class Found(NamedTuple):
    path: str
    is_empty: bool
    file: Callable[[], DataFile]


def _without(found: list[Found], unwanted: Callable[[Found], bool], reason: str) -> list[Found]:
    """Passes over the unwanted files, unless there are no others."""
    if not (kept := list(itertools.filterfalse(unwanted, found))):
        return found
    if len(kept) < len(found):
        warn_passed_over(sorted({each.path for each in found} - {each.path for each in kept}), reason)
    return kept


def _under(folder: str, wanted: Callable[[str], bool]) -> Iterable[str]:
    def fail(error: OSError) -> None:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_data, folders))
        yield from (os.path.join(parent, name) for name in names if is_data(name) and wanted(name.lower()))


def _on_disk(item: Any, wanted: Callable[[str], bool]) -> list[Found] | None:
    """None if nothing matches."""
    path = absolute("dataset_files", item)
    if os.path.lexists(path):
        matches = [path]
    else:
        # Not `path`: brackets in the working folder's name would be read as a pattern.
        matches = [os.path.abspath(match) for match in glob.glob(_local(item), recursive=True)]
        matches = [match for match in matches if not is_litter(os.path.basename(match))]
    if not matches:
        return None
    paths = {
        each for match in matches for each in (_under(match, wanted) if os.path.isdir(match) else [match])
    }
    return [
        Found(each, os.path.isfile(each) and not os.path.getsize(each), partial(DataFile.at, each))
        for each in paths
    ]


def find_files(
    given: Any,
    suffixes: tuple[str, ...],
    packings: tuple[str, ...] = ("",),
    storage_options: StorageOptions = None,
) -> list[DataFile]:
    """The files meant by a path or URL, a glob, a folder or a list of those, sorted by path.

    In a folder, those are the files whose names end in a suffix and then in a packing, such as ".gz".
    Empty files and Hugging Face's metadata files are passed over with a warning.
    """
    endings = tuple(suffix + packing for suffix in suffixes for packing in packings)
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise ValueError("dataset_files must not be empty")

    def wanted(name: str) -> bool:
        return name.endswith(endings)

    remote: Iterator[list[Found] | None] = iter(())
    if urls := list(filter(is_remote, items)):
        from mdpipe._readers.remote.finding import Finder

        remote = Finder(storage_options).find(urls, wanted)
    found: list[Found] = []
    for item in items:
        if not (more := next(remote) if is_remote(item) else _on_disk(item, wanted)):
            path = shown(item) if is_remote(item) else absolute("dataset_files", item)
            if more is None:
                raise ValueError(f"no file matches {path}")
            raise ValueError(f"{path} holds no file whose name ends in {', '.join(suffixes)}")
        found += more
    found = _without(found, lambda each: os.path.basename(each.path) in _METADATA, "metadata, not rows")
    found = _without(found, lambda each: each.is_empty, "empty")
    return list(_told_apart(each.file() for each in sorted(found, key=lambda each: each.path)))


def _told_apart(files: Iterable[DataFile]) -> Iterator[DataFile]:
    """URLs that differ only in their query, which is never shown, get a number."""
    for path, same in itertools.groupby(files, lambda file: file.path):
        numbers: dict[tuple[int, str], int] = {}
        for file in same:
            number = numbers.setdefault((file.size, file.version), len(numbers) + 1)
            yield file if number == 1 else replace(file, path=f"{path} ({number})")


def path_of(value: Any) -> str:
    """The `path` that the file at this path or URL has."""
    return unquote(parted(value)[0]) if is_remote(value) else absolute("dataset_files", value)
