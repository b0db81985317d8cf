"""The reader contract, which `mdpipe.sources` makes public, and the checks of what a reader gives.

Outside packages subclass these classes, so a member may be added only with a default that changes nothing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._plan.errors import Fatal
from mdpipe._shm.columns import Allocate, Values


class Reader(ABC):
    """It is made in the trainer, and each worker gets a pickled copy."""

    columns: Sequence[str]
    """The names of the columns, in the order in which `read` gives them."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return text that changes when the rows or their order do, but not when the data has only moved.

        A saved state holds a hash of it, and is refused if that differs. It must be the same in every
        process, and cheap: file names, sizes and options will do.
        """

    def prepare(self) -> None:  # noqa: B027
        """Optional. Import what `read` needs, once, before the workers fork. Open no file or connection."""


class IndexedReader(Reader):
    """A source of rows that can be read in any order. Subclass it, and give one to `from_reader`.

    Define `columns`, `__len__`, `fingerprint` and `read`.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
        """Return the rows at `indices`, in that order, as a list with an entry for each column.

        An entry is a list with a value for each row, or an array whose first axis is the row. It must not
        be changed afterwards. `indices` may hold repeats. After an exception the rows are read one at a
        time, and those that raise again are bad rows.

        `allocate(shape, dtype)` is like `np.empty`, but its array is in shared memory, so filling it as a
        column saves a copy. You may ignore it. Let its exceptions pass.
        """

    def locate(self, index: int) -> str | None:
        """Optional. Return the file that holds a row. It is shown in messages, so leave out any password."""
        return None

    def row_bytes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """Optional. Return the rough size of each row, so that fewer are read at once when they are large."""
        return None

    def labels(self, column: str) -> NDArray[Any]:
        """Optional, for `PKSampler`. Return a column's value for every row, or raise ValueError."""
        raise ValueError("PKSampler needs a source that knows its labels without reading its rows")


@dataclass(frozen=True)
class Unreadable:
    """What `SplitReader.read` yields in place of exactly one bad row: `Unreadable(error)`."""

    error: Exception
    """Why the row cannot be read."""


class SplitReader(Reader):
    """A source of rows in splits: parts, such as files or row groups, that are each read front to back.

    Subclass it, and give one to `from_reader`. Define `columns`, `num_splits`, `fingerprint`, `count` and
    `read`. Workers read different splits at the same time.
    """

    num_splits: int
    """The number of splits, which are numbered from 0."""

    @abstractmethod
    def count(self, split: int) -> int:
        """Return the number of rows in a split, unreadable ones included. It may scan the split.

        It is called for shards, for the dataset's length, and to check a split that was resumed.
        """

    @abstractmethod
    def read(self, split: int, skip: int) -> Iterator[list[Values] | Unreadable]:
        """Yield a split's rows after the first `skip`, in pieces of a few megabytes at most.

        A piece is a list with an entry for each column: a list with a value for each row, or an array whose
        first axis is the row. It must not be changed afterwards. For a bad row, yield an `Unreadable`,
        which counts as a row. An exception ends the run in every error mode, since it loses the rest of
        the split.

        `skip` is from 0 to `count(split)`. Several of these iterators may be open at once, and one may be
        dropped before its end.
        """

    def locate(self, split: int) -> str | None:
        """Optional. Return the file of a split. It is shown in messages, so leave out any password."""
        return None

    reads_in_threads: bool = False
    """Optional. True lets a shuffle read ahead on many threads at once, each with its own iterator."""

    def count_all(self) -> Sequence[int] | NDArray[np.int64]:
        """Optional. Return `count` of every split, if there is a faster way than one by one."""
        return [count_of(self, split) for split in range(self.num_splits)]

    def has_index(self) -> bool:
        """Optional. Return whether `count_all` would now answer without a scan. It changes no order."""
        return False

    def can_seek(self, split: int) -> bool:
        """Optional. Return whether `read_between` costs only its own rows, once `count_all` has run.

        The shuffled order depends on it, so it must follow from the data, and not from `has_index`. It must
        be the same for all splits of a file.
        """
        return False

    def read_between(self, split: int, start: int, stop: int) -> Iterator[list[Values] | Unreadable]:
        """Optional, with `can_seek`. Yield the rows from `start` to before `stop`, as `read` would."""
        raise NotImplementedError(f"{type(self).__name__} has can_seek, so it must define read_between")

    def stored_bytes(self) -> Sequence[int] | NDArray[np.int64] | None:
        """Optional. Return the size of each split. A shuffle then draws more often from the larger ones."""
        return None

    def mean_row_bytes(self) -> float | None:
        """Optional. Return the rough size of a row in memory. By default a few rows are read and measured.

        The shuffled order depends on it, so it must be the same with an index and without.
        """
        return None

    def open_split_bytes(self) -> int:
        """Optional. Return the memory that one iterator of `read` holds. If it is large, fewer are open."""
        return 0

    def unparsed(self) -> SplitReader | None:
        """Optional. Return a reader of the same splits and rows as they are stored, in columns of its own.

        A shuffle then reads and holds those, and calls `parse_rows` on each just before it is needed.
        """
        return None

    def parse_rows(self, piece: list[Values], splits: NDArray[np.int64]) -> list[Values]:
        """Optional, with `unparsed`. Turn that reader's rows, each from the split given, into this one's.

        After an exception the rows are parsed one at a time, and those that raise again are bad rows.
        """
        raise NotImplementedError(f"{type(self).__name__} has unparsed, so it must define parse_rows")


def is_built_in(reader: Reader) -> bool:
    return type(reader).__module__.startswith("mdpipe.")


def fingerprint_of(reader: Reader) -> str:
    if not isinstance(found := reader.fingerprint(), str):
        raise TypeError(f"{type(reader).__name__}.fingerprint must return a str, not {type(found).__name__}")
    return found


def count_of(reader: SplitReader, split: int) -> int:
    if not isinstance(rows := reader.count(split), int | np.integer) or rows < 0:
        raise ValueError(f"{type(reader).__name__}.count({split}) gave {rows!r:.80}, not a number of rows")
    return int(rows)


def counts_of(reader: SplitReader) -> NDArray[np.int64]:
    counts = np.array(reader.count_all(), np.int64)
    if counts.shape != (reader.num_splits,) or (counts < 0).any():
        raise ValueError(f"{type(reader).__name__}.count_all gave {counts!r:.80}, not the rows of each split")
    return counts


def path_of(reader: IndexedReader | SplitReader, number: int) -> str | None:
    """It is asked while another error is being reported, and must not replace that one."""
    try:
        return None if (path := reader.locate(number)) is None else str(path)
    except Exception as error:
        return f"a file that {type(reader).__name__}.locate could not name ({error!r})"


def checked(reader: Reader, piece: Any, rows: int | None = None, method: str = "read") -> list[Values]:
    """What `read` gave, if it has the right columns and rows. A wrong shape is a bug, not a bad row."""

    def wrong(what: str) -> Fatal:
        return Fatal(f"{type(reader).__name__}.{method} gave {what}")

    names = reader.columns
    if not isinstance(piece, list | tuple):
        raise wrong(f"a {type(piece).__name__}, not a list with an entry for each of {list(names)}")
    if len(piece) != len(names):
        raise wrong(f"{len(piece)} entries for the {len(names)} columns {list(names)}")
    for name, values in zip(names, piece):
        # Tuples are refused because rows usually are tuples, and n rows of n values would pass as columns.
        if not (isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim)):
            raise wrong(f"a {type(values).__name__} for column {name!r}, not a list or an array of its rows")
        if rows is not None and len(values) != rows:
            raise wrong(f"{len(values)} rows in column {name!r} for {rows} indices")
        if len(values) != len(piece[0]):
            raise wrong(f"{len(values)} rows in column {name!r} and {len(piece[0])} in column {names[0]!r}")
    return list(piece)


def copied(piece: list[Values]) -> list[Values]:
    """Keeps rows whole although an outside reader refills the list or the array that they came in."""
    return [
        values.copy()
        if isinstance(values, np.ndarray)
        else [each.copy() if isinstance(each, np.ndarray) else each for each in values]
        for values in piece
    ]


def read_rows(reader: IndexedReader, indices: NDArray[np.int64], allocate: Allocate) -> list[Values]:
    indices = indices.view()
    indices.flags.writeable = False  # sorting them in place would give each row another's key
    return checked(reader, reader.read(indices, allocate), len(indices))


def read_split(
    reader: SplitReader, split: int, skip: int, rows: int | None, copies: bool = False
) -> Iterator[list[Values] | Unreadable]:
    """The pieces of a split that has this many `rows`, if that is known."""

    def miscounted(found: str) -> Fatal:
        name = type(reader).__name__
        return Fatal(f"{name}.read({split}, skip={skip}) gave {found} rows, but count({split}) is {rows}")

    given = 0
    held: list[Values] | Unreadable | None = None
    for piece in reader.read(split, skip):
        if not isinstance(piece, Unreadable):
            piece = copied(checked(reader, piece)) if copies else checked(reader, piece)
        size = 1 if isinstance(piece, Unreadable) else len(piece[0])
        given += size
        if rows is not None and skip + given > rows:
            raise miscounted(f"at least {given}")
        if size and skip + given == rows:
            held = piece  # a shard stops at its last row, so look for surplus rows before giving that one
        elif size:
            yield piece
    if rows is not None and skip + given < rows:
        raise miscounted(str(given))
    if held is not None:
        yield held
