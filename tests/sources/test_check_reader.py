"""`check_reader` passes good readers, the built-in ones among them, and names each kind of fault."""

import os
import sqlite3

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import mdpipe as ds
from mdpipe.sources import IndexedReader, SplitReader, Unreadable, check_reader


class Thing:
    def __init__(self, number):
        self.letters = {f"{number}{letter}" for letter in "abcdef"}


def indexed(**members):
    """A maker of a good reader, with some members replaced."""
    good = {
        "columns": ("n",),
        "__len__": lambda self: 20,
        "fingerprint": lambda self: "same",
        "read": lambda self, indices, allocate: [indices * 2],
    }
    return lambda: type("Mine", (IndexedReader,), good | members)()


def in_splits(**members):
    good = {
        "columns": ("n",),
        "num_splits": 3,
        "fingerprint": lambda self: "same",
        "count": lambda self, split: 6,
        "read": lambda self, split, skip: ([[10 * split + row]] for row in range(skip, 6)),
    }
    return lambda: type("Mine", (SplitReader,), good | members)()


def counting(self, indices, allocate):
    self.calls = getattr(self, "calls", 0) + 1
    return [[self.calls] * len(indices)]


def keeping_a_connection(self, indices, allocate):
    if not hasattr(self, "db"):
        self.db = sqlite3.connect(":memory:")
        self.db.close()
    return [indices * 2]


def one_buffer(self, split, skip):
    buffer = np.empty(1, np.int64)
    for row in range(skip, 6):
        buffer[0] = row
        yield [buffer]


def one_cursor(self, split, skip):
    self.split = split
    for row in range(skip, 6):
        yield [[10 * self.split + row]]


def skip_forgets_bad_rows(self, split, skip):
    rows = [Unreadable(ValueError()), *([[row]] for row in range(5))]
    return rows[skip + 1 :] if skip else rows


def reading(function):
    return indexed(read=lambda self, indices, allocate: function(indices))


FAULTS = {
    "2 entries for the 1 columns": reading(lambda indices: [indices, indices]),
    "1 rows in column 'n' for 16 indices": reading(lambda indices: [indices[:1]]),
    "4 rows in column 'n' for 5 indices": reading(lambda indices: [list(dict.fromkeys(indices))]),
    "does not keep the order of its indices": reading(lambda indices: [np.sort(indices)]),
    "depends on which others are read with it: row 1 has 16": reading(
        lambda indices: [indices * len(indices)]
    ),
    r"\(float64\) in place of 0 \(int64\)": reading(lambda some: [some * (1.0 if len(some) > 1 else 1)]),
    "depends on what was read before it": indexed(read=counting),
    r"read\(\[19\]\) raised IndexError": reading(lambda indices: [np.arange(19)[indices]]),
    "storing the values that read gave": reading(lambda indices: [[(n for n in ()) for _ in indices]]),
    "no readable row": indexed(__len__=lambda self: 0),
    "cannot be pickled after use": indexed(read=keeping_a_connection),
    "fingerprint must return a str": indexed(fingerprint=lambda self: 7),
    "fingerprint differs when it is read a second": indexed(fingerprint=lambda self: os.urandom(8).hex()),
    r"locate\(0\) must return a str": indexed(locate=lambda self, index: index),
    "row_bytes gave the shape": indexed(row_bytes=lambda self, indices: np.ones(1)),
    "labels.'n'. differs": indexed(labels=lambda self, column: np.arange(20)),
    r"count\(2\) is 7, but read\(2, skip=0\) gave 6": in_splits(count=lambda self, split: 7),
    "first 1 rows: 6 rows in place of 5": in_splits(read=lambda self, split, skip: [[list(range(6))]]),
    "first 1 rows: row 1 has 0": in_splits(read=lambda self, split, skip: [[list(range(6 - skip))]]),
    "first 1 rows: 4 rows in place of 5": in_splits(read=skip_forgets_bad_rows),
    "do not reuse a buffer": in_splits(read=one_buffer),
    "differs while another is being read": in_splits(read=one_cursor),
    "Unreadable takes an exception": in_splits(read=lambda self, split, skip: [Unreadable("why")]),
}
FAULTS_ELSEWHERE = {
    "fingerprint differs in a pickled copy": indexed(fingerprint=lambda self: str(hash("data"))),
    "rows differ in a pickled copy in a fresh process": reading(lambda indices: [indices + os.getpid()]),
    "rows differ when a fresh process makes it": indexed(
        __init__=lambda self: setattr(self, "names", list({f"file {n}" for n in range(20)})),
        read=lambda self, indices, allocate: [[self.names[index] for index in indices]],
    ),
    "fails in a pickled copy in a fresh process:(?s:.*)no attribute 'factor'": indexed(
        __init__=lambda self: setattr(self, "factor", 2),
        __getstate__=lambda self: {},
        read=lambda self, indices, allocate: [indices * self.factor],
    ),
    "ended with status 3": indexed(__reduce__=lambda self: (os._exit, (3,))),
}


@pytest.mark.parametrize("message", [*FAULTS, *FAULTS_ELSEWHERE])
def test_each_fault_is_named(message):
    with pytest.raises(ValueError, match=f"^Mine breaks the reader contract: .*{message}"):
        check_reader((FAULTS | FAULTS_ELSEWHERE)[message])


def test_awkward_values_are_no_fault():
    def read(self, indices, allocate):
        numbers = indices.tolist()
        return [
            np.full(len(numbers), np.nan),
            [np.ones(n % 3) if n % 4 else None for n in numbers],
            [{"score": float("nan"), "thing": Thing(n)} for n in numbers],
            np.array([[str(n), "a"] for n in numbers]),
            np.ma.masked_less(indices, 3),
        ]

    check_reader(indexed(columns=list("abcde"), read=read, labels=[0, 1]))


def test_it_asks_for_a_function():
    with pytest.raises(TypeError, match="a function that makes the reader"):
        check_reader(indexed()())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["csv", "jsonl", "text", "parquet", "arrow", "folder", "slices"])
def test_built_in_readers_keep_the_contract(source, tmp_path):
    table = pa.table({"id": range(9), "tokens": [[1] * n for n in range(9)]})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=4)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text('x,y\n1,"a\nb"\n2\n3,c\n4,d\n')
        (tmp_path / f"{name}.jsonl").write_text('{"x": 1}\n{"x": \n\n{"x": 2.5}\n')
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.jpg").write_bytes(name.encode() * ord(name))
    make = {
        "csv": lambda: ds.CSVDataset(tmp_path, field_delim=","),
        "jsonl": lambda: ds.JsonlDataset(tmp_path),
        "text": lambda: ds.TextFileDataset(tmp_path / "*.csv"),
        "parquet": lambda: ds.ParquetDataset(tmp_path),
        "arrow": lambda: ds.ArrowDataset(table),
        "folder": lambda: ds.ImageFolderDataset(tmp_path),
        "slices": lambda: ds.NumpySlicesDataset(table.to_pydict()),
    }[source]
    check_reader(lambda: make()._reader)
