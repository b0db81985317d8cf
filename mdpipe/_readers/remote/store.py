"""What every kind of store shares: retries, errors without secrets, and one listing of each folder."""

from __future__ import annotations

import enum
import importlib
import itertools
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from mdpipe._readers.remote.errors import Changed, Missing, Refused, RemoteError, Unavailable
from mdpipe._readers.remote.overlap import each, threads
from mdpipe._util.urls import scrubbed

T = TypeVar("T")

PATIENCE_S = 120.0
FIRST_PAUSE_S = 0.05
CONNECT_S, STALL_S = 10.0, 30.0
_MAX_PAUSE_S = 10.0
_FEW_TRIES = 3
_WARN_AFTER_S = 10.0
_MANY_FOLDERS = 2000
_FRESH_S = 3


class Stat(NamedTuple):
    size: int
    modified_s: int = 0  # 0: not known
    tag: str = ""  # an ETag, or the like

    def is_fresh(self) -> bool:
        """Whether the object could be written again with no change to its time."""
        return abs(time.time() - self.modified_s) <= _FRESH_S

    def differs(self, other: Stat) -> bool:
        if self.size != other.size:
            return True
        if self.tag and other.tag:
            return self.tag != other.tag
        # Some servers round the time in a listing, and cut it in a header.
        return bool(self.modified_s and other.modified_s) and abs(self.modified_s - other.modified_s) > 1


class Listing(NamedTuple):
    folders: list[str]
    files: dict[str, Stat | None]  # None: the listing has only names


class Fault(enum.Enum):
    MISSING = enum.auto()
    REFUSED = enum.auto()  # tried a few times, with a new client, whose credentials may be newer
    EXPIRED = enum.auto()  # the same, patiently
    UNREACHABLE = enum.auto()  # tried patiently only if the store has answered before
    PASSING = enum.auto()
    LASTING = enum.auto()


class Failed(Exception):
    """One attempt's fault, where the client itself raises nothing."""

    def __init__(self, fault: Fault, cause: str, wait_s: float = 0.0) -> None:
        super().__init__(cause)
        self.fault, self.wait_s = fault, wait_s


def fault_of_status(status: int) -> Fault:
    if status in (404, 410):
        return Fault.MISSING
    if status in (400, 401, 403):  # S3 answers an expired token with 400.
        return Fault.REFUSED
    return Fault.PASSING if status in (408, 425, 429) or (status >= 500 and status != 501) else Fault.LASTING


class Store(ABC):
    """It pickles without its clients, and a fork makes its own. A key is a path within the store."""

    modules: ClassVar[tuple[str, ...]] = ()
    lists_trees: ClassVar[bool] = True
    key: str
    """That of the URL which it was made from."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._given, self._options = url, dict(options)
        self._has_answered = False
        self._listings: dict[str, Listing] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_listings": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name in self.modules:  # once, before the workers fork
            importlib.import_module(name)

    @abstractmethod
    def url(self, key: str) -> str:
        """Safe to show."""

    @abstractmethod
    def _stat(self, key: str) -> Stat:
        """A folder is missing."""

    @abstractmethod
    def _read(self, key: str, known: Stat, start: int, stop: int) -> bytes:
        """It must `_compare` what it finds with what is known."""

    @abstractmethod
    def _list(self, key: str, deep: bool) -> Listing: ...

    @abstractmethod
    def _fault(self, error: Exception) -> Fault: ...

    def _read_unknown(self, key: str) -> bytes:
        known = self._stat(key)
        return self._read(key, known, 0, known.size) if known.size else b""

    def _renew(self) -> None:  # noqa: B027
        """Drop the clients, so that new ones look for credentials again."""

    def version(self, stat: Stat) -> str:
        return stat.tag or str(stat.modified_s)

    def trusts(self, listed: Stat | None) -> bool:
        """Whether what a listing says of an object is enough to notice a change."""
        return listed is not None

    def stat(self, key: str, is_optional: bool = False) -> Stat | None:
        """None if there is no such object. One that is optional is taken to be missing if it is refused."""
        folder, _, name = key.rpartition("/")
        if self.lists_trees and any(listing := self._listings.get(folder, ())):
            assert listing
            if name not in listing.files or self.trusts(listing.files[name]):
                return listing.files.get(name)
        try:
            return self._retried(key, lambda: self._stat(key), is_optional)
        except Missing:
            return None

    def read(self, key: str, known: Stat, start: int, stop: int) -> bytes:
        def attempt() -> bytes:
            if len(data := self._read(key, known, start, stop)) != stop - start:
                self._compare(key, known, self._stat(key))
                raise Failed(Fault.PASSING, f"it gave {len(data)} bytes for a range of {stop - start}")
            return data

        return self._retried(key, attempt) if start < stop else b""

    def read_unknown(self, key: str) -> bytes:
        return self._retried(key, lambda: self._read_unknown(key))

    def listing(self, key: str) -> Listing:
        """A missing folder is empty."""
        if key not in self._listings:
            self._listings[key] = self._listed(key, False)
        return self._listings[key]

    def _listed(self, key: str, deep: bool) -> Listing:
        try:
            folders, files = self._retried(key, lambda: self._list(key, deep))
        except Missing:
            return Listing([], {})
        return Listing(sorted(folders), dict(sorted(files.items())))

    def trees(self, key: str, folders: list[str]) -> Iterator[dict[str, Stat | None]]:
        """The files under each of these folders of `key`, by their paths within it."""
        if not self.lists_trees:
            yield from each(lambda name: self.tree(joined(key, name)), folders)
        elif len(folders) <= _MANY_FOLDERS:  # A listing's pages come one after another, but listings overlap.
            yield from each(lambda name: self._listed(joined(key, name), True).files, folders)
        else:
            found: dict[str, dict[str, Stat | None]] = {name: {} for name in folders}
            for path, stat in self._listed(key, True).files.items():
                name, _, rest = path.partition("/")
                if rest and name in found:
                    found[name][rest] = stat
            yield from found.values()

    def tree(self, key: str, enters: Callable[[str], bool] = bool) -> dict[str, Stat | None]:
        folders, files = self.listing(key)
        folders, files = list(filter(enters, folders)), dict(files)
        for name, below in zip(folders, self.trees(key, folders)):
            files |= {f"{name}/{path}": stat for path, stat in below.items()}
        return files

    def _compare(self, key: str, known: Stat, found: Stat) -> None:
        if known.differs(found):
            sizes = f": it had {known.size} bytes and now has {found.size}" * (known.size != found.size)
            raise Changed(f"{self.url(key)} has changed since the dataset was made{sizes}")

    def safe(self, text: object) -> str:
        return scrubbed(str(text), self._given, self._options)

    def _retried(self, key: str, attempt: Callable[[], T], is_optional: bool = False) -> T:
        began, refusals, warned = time.monotonic(), 0, False
        for tries in itertools.count(1):
            try:
                result = attempt()
                self._has_answered = True
                return result
            except (RemoteError, MemoryError):
                raise
            except Failed as error:
                fault, cause, wait_s = error.fault, str(error), error.wait_s
            except Exception as error:  # Not chained to ours: its text may hold a secret.
                fault, cause, wait_s = self._fault(error), f"{type(error).__name__}: {error}", 0.0
            url, cause, spent_s = self.url(key), self.safe(cause)[:400], time.monotonic() - began
            refusals += fault is Fault.REFUSED
            if fault is Fault.MISSING or (refusals and is_optional):
                self._has_answered = True
                raise Missing(f"{url} does not exist")
            if refusals == _FEW_TRIES:
                raise Refused(f"{url} was refused; check the credentials and `storage_options` ({cause})")
            is_hopeless = fault is Fault.UNREACHABLE and not self._has_answered and tries >= _FEW_TRIES
            if fault is Fault.LASTING or is_hopeless or spent_s > PATIENCE_S:
                after = f" after {tries} tries in {spent_s:.0f} s" * (tries > 1)
                raise Unavailable(f"{url} cannot be read{after}: {cause}")
            if fault in (Fault.REFUSED, Fault.EXPIRED):
                self._renew()
            if spent_s > _WARN_AFTER_S and not warned:
                warned = True
                logging.getLogger("mdpipe").warning("still trying to read %s: %s", url, cause)
            jitter = 0.5 + os.urandom(1)[0] / 255  # not from `random`, which is the user's
            pause_s = min(FIRST_PAUSE_S * 2 ** min(tries - 1, 20), _MAX_PAUSE_S) * jitter
            if threads.closing.wait(max(pause_s, min(wait_s, PATIENCE_S - spent_s))):
                break
        raise Unavailable(f"{url} was still being read as the program ended")


def joined(key: str, name: str) -> str:
    return f"{key}/{name}" if key and not key.endswith("/") else key + name


_of_this_process: dict[Any, Any] = {}
_inherited: list[dict[Any, Any]] = []


def per_process(name: Any, make: Callable[[], T]) -> T:
    """Clients and open files. No lock guards them, since a fork could inherit it held."""
    found: T = _of_this_process.get(name)  # type: ignore[assignment]
    if found is None:
        found = _of_this_process.setdefault(name, make())
    return found


def forget(name: Any) -> None:
    _of_this_process.pop(name, None)


def _after_fork() -> None:
    _inherited.append(
        dict(_of_this_process)
    )  # Closing a client would say goodbye on the parent's connections.
    _of_this_process.clear()


os.register_at_fork(after_in_child=_after_fork)
