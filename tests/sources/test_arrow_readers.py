import datetime
import os
import pickle

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from reading import split_rows, stream_rows

from mdpipe._readers import arrow, splits
from mdpipe._readers.arrow import IpcReader, ParquetReader, TableReader
from mdpipe._readers.arrow_values import to_values
from mdpipe._readers.files import find_files

FILE_KINDS = ["parquet", "file", "compressed file", "stream"]
TABLE = pa.table({"id": np.arange(100), "text": [f"row {n}" for n in range(100)], "a.b": [[0.5]] * 100})


def write(path, table, kind, rows=30):
    if kind == "parquet":
        parquet.write_table(table, path, row_group_size=rows)
        return
    options = pa.ipc.IpcWriteOptions(compression="lz4" if "compressed" in kind else None)
    opener = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    with opener(str(path), table.schema, options=options) as writer:
        writer.write_table(table, rows)


def reader_of(paths, kind, columns=None):
    return (ParquetReader if kind == "parquet" else IpcReader)(find_files(paths, ()), columns)


def plain(value):
    """A form that compares by dtype and shape too."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("kind", [*FILE_KINDS, "mapped file", "table"])
def test_rows_stream_in_splits_and_pieces(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(splits, "SPLIT_BYTES", 1000)
    monkeypatch.setattr(splits, "PIECE_BYTES", 200)
    if kind == "mapped file":
        monkeypatch.setattr(arrow, "_MAP_BATCH_BYTES", 1)
    write(tmp_path / "0", TABLE[:70], kind)
    write(tmp_path / "1", TABLE[:0], kind)
    write(tmp_path / "2", TABLE[70:].select([2, 1, 0]), kind)
    columns = ["text", "a.b", "id"]
    reader = TableReader(TABLE, columns) if kind == "table" else reader_of(tmp_path / "*", kind, columns)
    assert stream_rows(reader) == [(f"row {n}", 0.5, n) for n in range(100)]
    assert reader.num_splits >= 3
    assert len(next(reader.read(0, 0))[0]) < 15


f32, i16 = np.float32, np.int16
TENSORS = pa.fixed_shape_tensor(pa.int16(), [2, 1], permutation=[1, 0])


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([1, None, 2], pa.int16()), [i16(1), None, i16(2)]),
        (pa.array([2**63 + 1, None], pa.uint64()), [np.uint64(2**63 + 1), None]),
        (pa.array([True, None]), [np.True_, None]),
        (pa.array(["a", None, ""]).dictionary_encode(), ["a", None, ""]),
        (pa.array([b"a\0", None], pa.large_binary()), [b"a\0", None]),
        (pa.nulls(2), [None, None]),
        (pa.array([datetime.date(2024, 1, 2), None]), [np.datetime64("2024-01-02"), None]),
        (
            pa.array([[1, 2], [], None, [None, 3]], pa.list_(pa.float32())),
            [f32([1, 2]), f32([]), None, [None, f32(3)]],
        ),
        (pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int16(), 2)), [i16([1, 2]), None, i16([3, 4])]),
        (pa.array([[[1], []], [[2]]], pa.list_(pa.list_(pa.int16()))), [[i16([1]), i16([])], [i16([2])]]),
        (pa.array([["a"], [], ["b", None]]), [["a"], [], ["b", None]]),
        (
            pa.array([{"n": 1, "s": "a"}, None, {"n": None, "s": "b"}]),
            [{"n": np.int64(1), "s": "a"}, None, {"n": None, "s": "b"}],
        ),
        (
            pa.ExtensionArray.from_storage(TENSORS, pa.array([[1, 2], None], TENSORS.storage_type)),
            [i16([[1, 2]]), None],
        ),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4), f32)), [np.ones((3, 4), f32)] * 2),
    ],
)
def test_a_value_is_the_same_alone_or_among_others(array, expected):
    assert plain(list(to_values(array))) == plain(expected)
    assert plain([to_values(array[n : n + 1])[0] for n in range(len(array))]) == plain(expected)
    assert all(row.flags.writeable for row in to_values(array) if isinstance(row, np.ndarray))


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_a_truncated_or_changed_file_is_named(tmp_path, kind):
    path = tmp_path / "shard"
    write(path, TABLE, kind)
    reader = reader_of(path, kind)
    split_rows(reader, 0)
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(OSError, match="shard has changed"):
        split_rows(reader, 0)
    with pytest.raises(ValueError, match="shard is truncated"):
        stream_rows(reader_of(path, kind))


def test_damaged_offsets_are_an_error_not_a_crash(tmp_path):
    path = tmp_path / "shard"
    write(path, pa.table({"text": ["abc", "de", "f"]}), "file")
    good, bad = (np.int32([0, middle, 5, 6]).tobytes() for middle in (3, 2**30))
    path.write_bytes(path.read_bytes().replace(good, bad))
    with pytest.raises(ValueError, match="shard is truncated, damaged"):
        stream_rows(reader_of(path, "file"))


@pytest.mark.parametrize("kind", ["parquet", "file"])
def test_columns_are_checked_in_every_file(tmp_path, kind):
    write(tmp_path / "0", TABLE, kind)
    write(tmp_path / "1", TABLE.select(["id"]), kind)
    with pytest.raises(ValueError, match=r"1 has the columns \['id'\], but"):
        reader_of(tmp_path / "*", kind)
    with pytest.raises(ValueError, match="1 has no column 'text'"):
        reader_of(tmp_path / "*", kind, ["text"])
    assert len(stream_rows(reader_of(tmp_path / "*", kind, ["id"]))) == 200


def test_a_large_row_group_is_not_loaded_whole(tmp_path):
    data = np.random.default_rng(0).random(3_000_000)
    parquet.write_table(
        pa.table({"x": data}), tmp_path / "big", row_group_size=len(data), use_dictionary=False
    )
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in reader_of(tmp_path / "big", "parquet").read(0, 0))
    assert 0 < peak - before < data.nbytes / 4


def test_a_table_travels_as_buffers_and_fingerprints_its_values():
    table = pa.table({"x": np.arange(100_000)})
    assert len(pickle.dumps(TableReader(table, None), 5, buffer_callback=lambda buffer: None)) < 2000
    a, b, c = (TableReader(pa.table({"x": [n, 2]}), None).fingerprint() for n in (0, 0, 1))
    assert a == b != c
