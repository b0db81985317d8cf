"""Finding and opening data files, and noticing when one has changed since its dataset was made."""

from __future__ import annotations

import glob
import hashlib
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar

Path = str | os.PathLike[str]
StorageOptions = Mapping[str, Any] | None

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
# What Hugging Face's tools write beside a dataset's parts.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SAMPLE_BYTES = 4096
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n(ext-.*\n)*oid sha256:")
_LFS_POINTER_BYTES = 1024
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")


def is_litter(name: str) -> bool:
    """Whether a folder entry is hidden, or was left there by a file manager."""
    return name.startswith(".") or name.lower() in _LITTER


def absolute(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty")
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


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
        if status.st_size < _LFS_POINTER_BYTES:
            with open(path, "rb") as file:
                if _LFS_POINTER.match(file.read()):
                    raise ValueError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
        return cls(path, status.st_size, status.st_mtime_ns, os.uname().nodename)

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


def read_ranges(ranges: Iterable[tuple[DataFile, int, int]]) -> Iterator[bytes]:
    """The bytes of each (file, start, stop), in order. Remote ones are fetched ahead, many at once."""
    for file, start, stop in ranges:
        yield file.read(start, stop)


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
    return Location(existing(name, value))


def decompressed(raw: BinaryIO) -> BinaryIO:
    """The content of a gzip, bzip2, xz or Zstandard file from `DataFile.open`; for any other, `raw` itself.

    Each decompressor raises its own classes of error at damaged data.
    """
    from xopen import xopen

    if _TEXT_LIKE_BZIP2.match(os.pread(raw.fileno(), 10, 0)):  # xopen looks at three letters only.
        return raw
    return xopen(raw, "rb", threads=0)  # With threads, it would start threads or other programs.


def warn_passed_over(paths: list[str], reason: str) -> None:
    if paths:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        logging.getLogger("mdpipe").warning("passed over %s%s: %s", ", ".join(paths[:3]), more, reason)


def _without(paths: list[str], unwanted: Callable[[str], bool], reason: str) -> list[str]:
    """Passes over the unwanted files, unless there are no others."""
    dropped = set(filter(unwanted, paths))
    if dropped.issuperset(paths):
        return paths
    warn_passed_over(sorted(dropped), reason)
    return [path for path in paths if path not in dropped]


def _under(folder: str, wanted: Callable[[str], bool]) -> Iterable[str]:
    def fail(error: OSError) -> None:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}")

    def is_data(name: str) -> bool:
        # Spark and Hive keep their own records under names that begin with an underscore.
        return not is_litter(name) and not name.startswith("_")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_data, folders))
        yield from (os.path.join(parent, name) for name in names if is_data(name) and wanted(name.lower()))


def find_files(
    given: Any,
    suffixes: tuple[str, ...],
    packings: tuple[str, ...] = ("",),
    storage_options: StorageOptions = None,
) -> list[DataFile]:
    """The files meant by a path, a glob, a folder or a list of those, sorted by path.

    In a folder, those are the files whose names end in a suffix and then in a packing, such as ".gz".
    Empty files and Hugging Face's metadata files are passed over with a warning.
    """
    endings = tuple(suffix + packing for suffix in suffixes for packing in packings)
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise ValueError("dataset_files must not be empty")
    paths: list[str] = []
    for item in items:
        path = absolute("dataset_files", item)
        if os.path.lexists(path):
            matches = [path]
        else:
            # Not `path`: brackets in the working folder's name would be read as a pattern.
            pattern = os.path.expanduser(os.fsdecode(item))
            matches = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
            matches = [match for match in matches if not is_litter(os.path.basename(match))]
        if not matches:
            raise ValueError(f"no file matches {path}")
        found: set[str] = set()
        for match in matches:
            is_folder = os.path.isdir(match)
            found.update(_under(match, lambda name: name.endswith(endings)) if is_folder else [match])
        if not found:
            raise ValueError(f"{path} holds no file whose name ends in {', '.join(suffixes)}")
        paths += found
    paths = _without(paths, lambda path: os.path.basename(path) in _METADATA, "metadata, not rows")
    paths = _without(paths, lambda path: os.path.isfile(path) and not os.path.getsize(path), "empty")
    return [DataFile.at(path) for path in sorted(paths)]
