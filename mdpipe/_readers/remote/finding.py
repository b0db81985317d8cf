"""From URLs, patterns and folders to the objects that they mean."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from mdpipe._readers.files import Found, StorageOptions, is_data, is_litter
from mdpipe._readers.remote.errors import Refused
from mdpipe._readers.remote.objects import RemoteLocation
from mdpipe._readers.remote.overlap import each
from mdpipe._readers.remote.store import Stat, Store, joined
from mdpipe._util.checks import check_int
from mdpipe._util.urls import MASK, parted, shown

if TYPE_CHECKING:
    from mdpipe._readers.remote.kept import Kept

_PATTERN = re.compile(r"[*?\[]")
_LISTED_FROM = 100  # For so many objects of one folder, listing it is cheaper than asking about each.


def _kept(folder: Any, max_bytes: Any) -> Kept | None:
    if folder is None or folder is False:
        if max_bytes is not None:
            raise ValueError('storage_options has "cache_max_bytes", but no "cache"')
        return None
    if folder is not True and not isinstance(folder, str | os.PathLike):
        raise TypeError(f'"cache" in storage_options must be True or a folder, not {type(folder).__name__}')
    from mdpipe._readers.remote.kept import Kept
    from mdpipe._store.blobs import BlobStore
    from mdpipe._store.folder import default_folder

    path = default_folder() if folder is True else os.path.abspath(os.path.expanduser(folder))
    return Kept(
        BlobStore(path, None if max_bytes is None else check_int("cache_max_bytes", max_bytes, 0, 2**62))
    )


def _store(url: str, options: Mapping[str, Any]) -> Store:
    """Each client is imported only when it is needed."""
    scheme = url.partition("://")[0].lower()
    if scheme in ("http", "https"):
        from mdpipe._readers.remote.web import WebStore

        return WebStore(url, options)
    if scheme in ("s3", "gs"):
        from mdpipe._readers.remote.buckets import GoogleStore, S3Store

        return (S3Store if scheme == "s3" else GoogleStore)(url, options)
    from mdpipe._readers.remote.others import FsspecStore

    return FsspecStore(url, options)


class Finder:
    """URLs of one folder share a store, and so its listings."""

    def __init__(self, storage_options: StorageOptions) -> None:
        if isinstance(storage_options, str) and storage_options == MASK:
            raise ValueError("its storage_options were not saved; give them to deserialize")
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
        self._options = dict(storage_options or {})
        self._kept = _kept(self._options.pop("cache", None), self._options.pop("cache_max_bytes", None))
        self._folders: dict[str, RemoteLocation] = {}

    def locate(self, url: str) -> RemoteLocation:
        if MASK in parted(url)[1:]:
            raise ValueError(f"{shown(url)} was saved without its secret; put that in place of {MASK}")
        folder, _, name = url.rpartition("/")
        is_plain = "::" not in url and "?" not in url and re.fullmatch(r"\w[\w.=-]*", name)
        if is_plain and folder in self._folders:
            return self._folders[folder] / name
        store = _store(url, self._options)
        found = RemoteLocation(store.url(store.key), store, store.key, self._kept)
        if is_plain and found.name == name and not folder.endswith("/"):
            self._folders[folder] = found.parent
        return found

    def existing(self, name: str, url: str) -> RemoteLocation:
        if not (_stat_if_file(place := self.locate(url)) or place.is_folder()):
            raise ValueError(f"{name} does not exist: {place.path}")
        return place

    def find(self, urls: list[str], wanted: Callable[[str], bool]) -> Iterator[list[Found] | None]:
        """For each URL its objects, or None if nothing matches. `wanted` chooses among those of a folder."""
        places = [self.locate(url) for url in urls]
        for folder, count in Counter(place.parent for place in places).items():
            if count >= _LISTED_FROM and folder.store.lists_trees:
                with contextlib.suppress(Refused):
                    folder.entries()
        return each(lambda place: _objects(place, wanted), places)


def _found(place: RemoteLocation, stat: Stat) -> Found:
    return Found(place.path, not stat.size, partial(place.checked, stat))


def _objects(place: RemoteLocation, wanted: Callable[[str], bool]) -> list[Found] | None:
    store, is_pattern = place.store, _PATTERN.search(place.key)
    if not is_pattern and (stat := _stat_if_file(place)):
        return [_found(place, stat)]
    folders, files = _matches(store, place.key) if is_pattern else ([place.key] * place.is_folder(), {})
    if not folders and not files:
        return None
    for folder in folders:
        for path, listed in store.tree(folder, is_data).items():
            if all(map(is_data, path.split("/"))) and wanted(path.rpartition("/")[2].lower()):
                files[joined(folder, path)] = listed
    unsure = [key for key, listed in files.items() if not store.trusts(listed)]
    files |= dict(zip(unsure, each(store.stat, unsure)))
    if gone := [key for key, stat in files.items() if stat is None]:
        raise ValueError(f"{store.url(gone[0])} is listed, but does not exist")
    return [_found(place.at(key), stat) for key, stat in files.items() if stat is not None]


def _stat_if_file(place: RemoteLocation) -> Stat | None:
    """Leave to read what is under a prefix need not cover the prefix itself."""
    try:
        return place.store.stat(place.key)
    except Refused:
        with contextlib.suppress(Refused):
            if place.is_folder():
                return None
        raise


def _matches(store: Store, pattern: str) -> tuple[list[str], dict[str, Stat | None]]:
    """The keys of the folders and files that match. Only folders that could hold one are listed."""
    parts = pattern.split("/")
    first = next(place for place, part in enumerate(parts) if _PATTERN.search(part))
    folders: list[str] = ["/".join(parts[:first]) or "/" * pattern.startswith("/")]
    files: dict[str, Stat | None] = {}
    for place, part in enumerate(parts[first:], first):
        if part == "**":
            from fsspec.utils import glob_translate

            fits = re.compile(glob_translate("/".join(parts[place:]))).match
            return [], {
                joined(folder, path): listed
                for folder in folders
                for path, listed in store.tree(folder).items()
                if fits(path) and not any(map(is_litter, path.split("/")))
            }
        listings, folders, files = list(zip(folders, each(store.listing, folders))), [], {}
        for folder, listing in listings:
            names = [*listing.folders, *listing.files]
            chosen = [part] if part in names else [n for n in fnmatch.filter(names, part) if not is_litter(n)]
            folders += [joined(folder, name) for name in chosen if name not in listing.files]
            files |= {joined(folder, name): listing.files[name] for name in chosen if name in listing.files}
    return folders, files
