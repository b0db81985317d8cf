"""`check_reader`: the reader contract as a test that an author can run."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from mdpipe._plan.errors import Fatal
from mdpipe._readers import contract
from mdpipe._readers.contract import IndexedReader, SplitReader, Unreadable
from mdpipe._shm.builder import column_of
from mdpipe.sources._from_reader import check_members

_AnyReader = IndexedReader | SplitReader
_Row = dict[str, Any] | None  # None: unreadable

_GROUP = 16
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from mdpipe.sources._check import _answer; _answer(sys.argv[1])"
)


class _Contents(NamedTuple):
    layout: dict[str, Any]
    rows: list[list[_Row]]  # of each split; an IndexedReader has one list
    fingerprint: str


def check_reader(make_reader: Callable[[], IndexedReader | SplitReader]) -> None:
    """Test a reader against the contract, and raise a ValueError that names the first fault.

    `make_reader` takes no arguments, as in `check_reader(lambda: MyReader(path))`. It is called here and in
    a fresh process, as each rank and each resumed job makes its own reader. Every row is read several times
    and held in memory, so give it a small sample of data. Any exception from the reader counts as a fault.
    """
    if isinstance(make_reader, IndexedReader | SplitReader) or not callable(make_reader):
        raise TypeError("check_reader takes a function that makes the reader, such as lambda: MyReader(path)")
    reader = make_reader()
    try:
        contents = _contents(reader)
        if not any(row is not None for rows in contents.rows for row in rows):
            raise Fatal("it has no readable row, so nothing can be checked")
        if isinstance(reader, IndexedReader):
            _check_indexed(reader, contents.rows[0])
        else:
            _check_splits(reader, contents.rows)
        _compare(contents, _contents(reader), "when it is read a second time")
        _check_elsewhere(make_reader, reader, contents)
    except Fatal as fault:
        raise ValueError(f"{type(reader).__name__} breaks the reader contract: {fault}") from fault.__cause__


@contextlib.contextmanager
def _calling(what: str) -> Iterator[None]:
    try:
        yield
    except Fatal:
        raise
    except Exception as error:
        raise Fatal(f"{what} raised {type(error).__name__}: {error}") from error


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        if a.shape != b.shape or (a.dtype != b.dtype and a.dtype.kind not in "US"):
            return False
        plain = a.dtype.kind not in "OUSVT" and type(a) is np.ndarray
        return np.array_equal(a, b, equal_nan=True) if plain else _same(a.tolist(), b.tolist())
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if cloudpickle.dumps(a) == cloudpickle.dumps(b):
        return True
    if a.__eq__(b) is NotImplemented and hasattr(a, "__dict__"):  # its class has no __eq__
        return bool(vars(a)) and _same(vars(a), vars(b))
    return bool(np.all(np.asarray(a == b)))


def _expect(expected: list[_Row], found: list[_Row], fault: str, numbers: Iterable[int] = ()) -> None:
    """`numbers` are the rows' numbers, if they do not count from 0."""
    if len(found) != len(expected):
        raise Fatal(f"{fault}: {len(found)} rows in place of {len(expected)}")
    for number, ours, theirs in zip(list(numbers) or range(len(found)), expected, found):
        if ours is None or theirs is None:
            if ours is not theirs:
                raise Fatal(f"{fault}: row {number} is unreadable only some of the time")
            continue
        for name in ours:
            if not _same(ours[name], theirs[name]):
                values = f"{_show(theirs[name])} in place of {_show(ours[name])}"
                raise Fatal(f"{fault}: row {number} has {values} in column {name!r}")


def _show(value: Any) -> str:
    return f"{value!s:.80} ({value.dtype})" if isinstance(value, np.ndarray) else f"{value!r:.80}"


def _rows(reader: _AnyReader, pieces: Iterable[Any]) -> list[_Row]:
    """The values as a pipeline would deliver them."""

    def rows_of(piece: Any) -> list[_Row]:
        if isinstance(piece, Unreadable):
            if not isinstance(piece.error, Exception):
                raise Fatal(f"Unreadable takes an exception, not a {type(piece.error).__name__}")
            return [None]
        with _calling("storing the values that read gave"):
            columns = [copy.deepcopy(list(column_of(values).views())) for values in piece]
        return [dict(zip(reader.columns, row)) for row in zip(*columns)]

    seen = [(piece, rows_of(piece)) for piece in pieces]
    for piece, rows in seen:
        _expect(rows, rows_of(piece), "read changed values that it had already given; do not reuse a buffer")
    return [row for _, rows in seen for row in rows]


def _by_index(reader: IndexedReader, indices: Iterable[int], group: int) -> list[_Row]:
    order = np.fromiter(indices, np.int64)

    def read(part: Any) -> Any:
        with _calling(f"read({part.tolist()})"):
            return contract.read_rows(reader, part, np.empty)

    return _rows(reader, (read(order[start : start + group]) for start in range(0, len(order), group)))


def _pieces(reader: SplitReader, split: int, skip: int = 0) -> Iterator[Any]:
    with _calling(f"read({split}, skip={skip})"):
        yield from contract.read_split(reader, split, skip, None)


def _contents(reader: _AnyReader) -> _Contents:
    check_members(reader)
    with _calling("prepare()"):
        reader.prepare()
    layout: dict[str, Any] = {"columns": list(reader.columns)}
    if isinstance(reader, IndexedReader):
        with _calling("__len__()"):
            layout["the length"] = len(reader)
        rows = [_by_index(reader, range(len(reader)), 1)]
    else:
        layout["num_splits"] = reader.num_splits
        rows = [_rows(reader, _pieces(reader, split)) for split in range(reader.num_splits)]
    with _calling("fingerprint()"):
        return _Contents(layout, rows, contract.fingerprint_of(reader))


def _compare(ours: _Contents, theirs: _Contents, when: str) -> None:
    for name, value in ours.layout.items():
        if theirs.layout.get(name) != value:
            raise Fatal(f"{name} is {theirs.layout.get(name)} {when}, and was {value}")
    for split, pair in enumerate(zip(ours.rows, theirs.rows)):
        where = f" of split {split}" if "num_splits" in ours.layout else ""
        _expect(*pair, f"the rows{where} differ {when}")
    if ours.fingerprint != theirs.fingerprint:
        raise Fatal(f"the fingerprint differs {when}, so no state would load; use no hash(), id() or time")


def _check_locate(reader: _AnyReader, count: int) -> None:
    for number in range(count):
        with _calling(f"locate({number})"):
            if not isinstance(path := reader.locate(number), str | None):
                raise Fatal(f"locate({number}) must return a str or None, not a {type(path).__name__}")


def _check_indexed(reader: IndexedReader, rows: list[_Row]) -> None:
    everything = list(range(len(rows)))
    shuffled = np.random.default_rng(0).permutation(len(rows)).tolist()
    for indices, group, fault in [
        (everything[::-1], 1, "a row depends on what was read before it"),
        (everything, _GROUP, "a row depends on which others are read with it"),
        (shuffled, _GROUP, "read does not keep the order of its indices"),
        (everything[:1] + shuffled[:3] + everything[:1], _GROUP, "read mishandles a repeated index"),
    ]:
        _expect([rows[index] for index in indices], _by_index(reader, indices, group), fault, indices)
    _check_locate(reader, len(rows))
    with _calling("row_bytes()"):
        sizes = reader.row_bytes(np.arange(len(rows)))
    if sizes is not None and np.shape(sizes) != (len(rows),):
        raise Fatal(f"row_bytes gave the shape {np.shape(sizes)} for {len(rows)} indices")
    for name in reader.columns if callable(reader.labels) else ():
        with _calling(f"labels({name!r})"), contextlib.suppress(ValueError):
            if not np.array_equal(reader.labels(name), np.array([row[name] for row in rows if row])):
                raise Fatal(f"labels({name!r}) differs from the column that read gives")


def _check_splits(reader: SplitReader, splits: list[list[_Row]]) -> None:
    for split, rows in reversed(list(enumerate(splits))):
        with _calling(f"count({split})"):
            if (count := contract.count_of(reader, split)) != len(rows):
                raise Fatal(f"count({split}) is {count}, but read({split}, skip=0) gave {len(rows)} rows")
        fault = f"split {split} depends on what was read before it"
        _expect(rows, _rows(reader, _pieces(reader, split)), fault)
        after_bad = [number + 1 for number, row in enumerate(rows) if row is None][:3]
        for skip in sorted({1, count // 3, count // 2, count - 1, count, *after_bad}):
            if 0 < skip <= count:
                fault = f"read({split}, skip={skip}) does not leave out exactly the first {skip} rows"
                _expect(rows[skip:], _rows(reader, _pieces(reader, split, skip)), fault, range(skip, count))
        # Take pieces of this split and of its neighbour in turn.
        turns = zip_longest(_pieces(reader, split), _pieces(reader, (split - 1) % len(splits)))
        found = _rows(reader, (piece for piece, _ in turns if piece is not None))
        _expect(rows, found, f"split {split} differs while another is being read")
    _check_locate(reader, len(splits))


def _check_elsewhere(make_reader: Callable[[], _AnyReader], reader: _AnyReader, contents: _Contents) -> None:
    try:
        pickled = cloudpickle.dumps(reader)
    except Exception as error:
        advice = "open files and connections in the method that uses them, or drop them in __getstate__"
        raise Fatal(f"it cannot be pickled after use ({error}); {advice}") from error
    with _calling("pickling make_reader"):
        question = pickle.dumps((pickled, cloudpickle.dumps(make_reader)))
    other_seed = {"PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "exchange")
        path.write_bytes(question)
        command = [sys.executable, "-c", _CHILD, str(path), *map(str, sys.path)]
        if status := subprocess.run(
            command, stdin=subprocess.DEVNULL, env=os.environ | other_seed
        ).returncode:
            raise Fatal(f"a fresh process that read it ended with status {status}")
        answers = pickle.loads(path.read_bytes())
    for answer, when in zip(
        answers, ("in a pickled copy in a fresh process", "when a fresh process makes it")
    ):
        if isinstance(answer, str):
            raise Fatal(f"it fails {when}:\n{answer}")
        _compare(contents, answer, when)


def _answer(path: str) -> None:
    """In the fresh process: read the pickled reader, then a new one. A failure is given as its traceback."""
    pickled, maker = pickle.loads(Path(path).read_bytes())
    answers: list[_Contents | str] = []
    for data in (pickled, maker):
        try:
            loaded = pickle.loads(data)
            answers.append(_contents(loaded() if data is maker else loaded))
        except Exception:
            answers.append(traceback.format_exc())
    Path(path).write_bytes(cloudpickle.dumps(answers))
