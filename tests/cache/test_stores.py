"""The stores by themselves: every kind of value, limits, damage, and whose files they touch."""

import datetime
import decimal
import os
import pickle
import random
import stat
import struct
import zoneinfo

import numpy as np
import pyarrow as pa
import pytest

from mdpipe._shm.builder import column_of
from mdpipe._store import folder as folders
from mdpipe._store.blobs import BlobStore
from mdpipe._store.block import Unstorable, encode
from mdpipe._store.file import StoreFile
from mdpipe._store.folder import FolderFile
from mdpipe._store.rows import KEPT, MISS, RowStore

WHEN = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
COLUMNS = {
    "number": [1, 2, 3],
    "flag": [True, False, True],
    "image": [np.full((2, 3), n, np.uint8) for n in range(3)],
    "tokens": [np.arange(n, dtype=np.int32) for n in (2, 0, 5)],
    "boxes": [np.ones((n, 4), np.float16) for n in (1, 0, 2)],
    "empty": [np.zeros((0, 2))] * 3,
    "text": ["é", "", "a\0"],
    "words": [np.array(["a", "bc"]), np.array(["de"]), np.array(["fg", "h", "i"])],
    "bytes": [b"\0", b"", b"abc"],
    "days": [np.datetime64(n, "D") for n in range(3)],
    "records": [np.zeros(2, [("a", ">i2"), ("b", "f4", (2,))])] * 3,
    "nested": [{"a": [1, (2.5, None)], 3: np.float32(1)}, None, [np.arange(2), np.arange(3), b"x", {1j}]],
    "times": [WHEN, WHEN.replace(tzinfo=zoneinfo.ZoneInfo("UTC")), (WHEN.date(), WHEN - WHEN)],
    "others": [decimal.Decimal("1.10"), 2**80, np.array([None, "a"], object)],
}


def folder_store(tmp_path, size=100, max_bytes=None, salt=0):
    return RowStore(FolderFile(str(tmp_path / folders.own_name("x", "rows")), max_bytes, "about"), size, salt)


@pytest.fixture(params=["memory", "folder"])
def make(request, tmp_path):
    if request.param == "folder":
        return lambda max_bytes=None: folder_store(tmp_path, max_bytes=max_bytes)
    return lambda max_bytes=2**30: RowStore(StoreFile.in_memory(max_bytes), 100)


def fill(store, ids, width=10, stamps=None):
    return store.put(np.array(ids), ["x"], [column_of([np.full(width, n) for n in ids])], stamps)


def firsts(store, ids, stamps=None):
    return [row and int(row[1][0][0]) for row in store.get(np.array(ids), stamps)]


def test_every_kind_of_column_comes_back_in_any_order(make):
    store, columns = make(), [column_of(values) for values in COLUMNS.values()]
    assert store.put(np.array([7, 99, 0]), list(COLUMNS), columns) == 3
    other = pickle.loads(pickle.dumps(store))
    last, missing, first, second = other.get(np.array([0, 1, 7, 99]))
    assert missing is None
    assert first[0] == tuple(COLUMNS)
    for column, *found in zip(columns, first[1], second[1], last[1]):
        assert [repr(value) for value in column_of(found).views()] == list(map(repr, column.views()))


def test_a_block_is_an_arrow_stream():
    block = encode(["n", "text"], [column_of([1, 2]), column_of(["a", "b"])], False).tobytes()
    start = block.index(b"\xff" * 4, 16 + struct.unpack_from("<I", block)[0])
    assert pa.ipc.open_stream(block[start:]).read_all().to_pydict() == {"n": [1, 2], "text": ["a", "b"]}


def test_a_folder_takes_no_pickle_and_memory_does(tmp_path):
    column = column_of([range(3)])
    with pytest.raises(Unstorable, match=r"column 'x' holds a builtins\.range"):
        folder_store(tmp_path).put(np.array([0]), ["x"], [column])
    store = RowStore(StoreFile.in_memory(2**20), 1)
    store.put(np.array([0]), ["x"], [column])
    assert store.get(np.array([0])) == [(("x",), [range(3)])]


def test_another_stamp_or_salt_is_a_miss_and_marks_are_found(make):
    store, stamps = make(), np.array([5, 6], np.uint64)
    fill(store, [1, 2], stamps=stamps)
    store.mark(np.array([3]), 9)
    assert firsts(store, [1, 2], np.array([5, 7], np.uint64)) == [1, None]
    assert store.find(np.array([1, 2]), stamps).tolist() == [KEPT, KEPT]
    assert store.find(np.array([1, 3, 4])).tolist() == [MISS, 9, MISS]
    assert firsts(RowStore(store.file, 100, salt=1), [1, 2], stamps) == [None, None]


def test_when_full_it_keeps_what_it_has(make):
    store = make(200_000)
    kept = sum(fill(store, range(start, start + 10), 1000) for start in range(0, 100, 10))
    assert 20 <= kept <= 25
    assert firsts(store, range(100)) == [*range(kept), *[None] * (100 - kept)]
    assert store.file.is_full()
    assert store.file.used_bytes() <= 200_000 + 8192


def test_dropping_frees_the_pages_and_tells_a_reader():
    store = RowStore(StoreFile.in_memory(2**30), 100)
    fill(store, range(100), 1000)
    assert store.get(np.array([5]), copy=False)[0][1][0][0] == 5
    pickle.loads(pickle.dumps(store.file)).drop()
    assert not store.is_current()
    assert store.file.used_bytes() == 0
    fill(store, [6])
    assert firsts(store, [5, 6]) == [None, 6]


def test_damage_anywhere_gives_a_miss_or_the_right_row(tmp_path):
    names, ids = list(COLUMNS), np.arange(3)
    store = folder_store(tmp_path, 3)
    store.put(ids, names, [column_of(values) for values in COLUMNS.values()])
    expected, draw, misses = list(map(repr, store.get(ids))), random.Random(0), 0
    with open(store.file.path, "r+b", buffering=0) as file:
        whole = file.read()
        for trial in range(400):
            at = draw.randrange(4000, len(whole))
            file.truncate(at) if trial % 10 == 0 else os.pwrite(file.fileno(), draw.randbytes(3), at)
            for row, right in zip((store if trial % 2 else folder_store(tmp_path, 3)).get(ids), expected):
                misses += row is None
                assert row is None or repr(row) == right
            os.pwrite(file.fileno(), whole, 0)
            file.truncate(len(whole))
            assert list(map(repr, store.get(ids))) == expected
    assert misses > 100


def test_a_file_that_others_could_have_written_is_not_used(tmp_path):
    store = folder_store(tmp_path / "new")
    fill(store, [1])
    assert stat.S_IMODE(os.stat(tmp_path / "new").st_mode) == 0o700
    assert stat.S_IMODE(os.stat(store.file.path).st_mode) == 0o600
    os.chmod(store.file.path, 0o666)
    again = folder_store(tmp_path / "new")
    assert firsts(again, [1]) == [None]
    assert "others can write" in str(again.fault)


def test_blobs_are_capped_checked_and_cleared_alone(tmp_path):
    store = BlobStore(str(tmp_path), 30_000)
    assert [store.put(f"key {n}", bytes([n]) * 8000) for n in range(4)] == [True, True, True, False]
    other = pickle.loads(pickle.dumps(store))
    assert [other.get(f"key {n}") for n in (2, 3)] == [b"\2" * 8000, None]
    for path in tmp_path.rglob("*.blob"):
        path.write_bytes(path.read_bytes()[:-1])
    assert other.get("key 2") is None
    assert other.put("key 2", b"\2" * 8000)
    (entry,) = folders.entries(str(tmp_path))
    (own := path.parent / "notes.txt").write_text("mine")
    folders.delete(entry)
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == [own]
    assert store.put("key 3", b"3")
    assert other.get("key 3") == b"3"
