"""No value is lost to promotion, masking, overflow or padding."""

import datetime
import random

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import rows_of

import mdpipe as ds
from mdpipe import transforms, vision
from mdpipe._shm import promotion
from mdpipe.dataset._handoff import each_array

BIG = 2**63


@pytest.fixture(autouse=True)
def in_process(fresh_config):
    """Tests that also run on workers ask for `backend`, which is set up after this."""
    ds.config.set_debug_mode(True)


def source(values):
    return ds.GeneratorDataset([(value,) for value in values], "x", shuffle=False)


def slices(values):
    return ds.NumpySlicesDataset({"x": values}, shuffle=False)


def only(dataset):
    ((batch,),) = rows_of(dataset)
    return batch


def padded(values, shape=None, fill=None):
    return only(source(values).padded_batch(len(values), pad_info={"x": (shape, fill)}))


def python(value):
    """As Python's numbers, which compare exactly."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return [python(each) for each in value] if isinstance(value, list) else value


# Promotion


def test_ids_on_both_sides_of_the_sign_bit_stay_distinct(backend):
    """numpy#18875"""
    ids = [BIG - 2, BIG - 1, BIG, BIG + 1]
    batch = only(source(ids).batch(4))
    assert (batch.dtype, batch.tolist()) == (np.uint64, ids)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2.5], "f8"),
        ([np.int8(1), np.uint8(200)], "i2"),
        ([np.int32(2**24 + 1), np.float32(0.5)], "f8"),
        ([np.uint64(2**60 + 1), -1], "i8"),
        ([BIG + 1, -1], "O"),
        ([2**70 + 1, 1], "O"),
        ([2**53 + 1, 0.5], "O"),
        ([BIG - 1, np.float32(0.5)], "O"),
        ([2**53 + 1, 1j], "O"),
        ([[BIG + 1, 1], [2, 3]], "u8"),
        ([[0.5, 2**53 + 1], [1.0, 2.0]], "O"),
        ([[np.uint64(BIG + 1), np.int64(1)]] * 2, "u8"),
        ([[np.array([BIG + 1], "u8"), np.array([1])]] * 2, "u8"),
    ],
)
@pytest.mark.parametrize("make", [source, slices])
def test_a_batch_takes_a_type_that_holds_every_value(make, values, dtype):
    batch = only(make(values).batch(len(values)))
    assert (batch.dtype, python(batch)) == (np.dtype(dtype), python(values))


def test_random_numbers_survive_every_way_of_batching():
    chance = random.Random(0)
    pool = [0, -1, True, 0.5, 2**53 + 1, -(2**53) - 1, BIG - 1, BIG, 2**64 - 1, 2**64 + 1, -BIG, 1e300]
    pool += [np.uint64(BIG + 3), np.int64(2**60 + 1), np.float32(0.25), np.uint8(255), np.float16(3)]
    rows = [[chance.choice(pool) for _ in range(2)] for _ in range(400)]
    ways = [
        lambda dataset: dataset.batch(2),
        lambda dataset: dataset.padded_batch(2, pad_info={}),
        lambda dataset: dataset.bucket_batch_by_length("x", [9], [2, 2]),
        lambda dataset: dataset.map(lambda x: {"a": {"b": x}}).batch(2).map(lambda d: (d["a"]["b"],)),
    ]
    for make in (source, slices):
        for way in ways:
            assert [row for (batch,) in rows_of(way(make(rows))) for row in python(batch)] == python(rows)


def test_dates_in_different_units_keep_their_values():
    far, fine = np.datetime64("9999-12-31", "us"), np.datetime64("2020-01-01T00:00:00.000000001")
    assert only(source([far, fine.astype("M8[s]").astype("M8[ns]")]).batch(2)).dtype == far.dtype
    assert list(map(str, only(source([far, fine]).batch(2)))) == [str(far), str(fine)]
    assert list(map(str, only(source([[far, fine]])))) == [str(far), str(fine)]


@pytest.mark.slow
def test_torch_tensors_of_different_types_keep_their_values():
    torch = pytest.importorskip("torch")
    batch = only(source([torch.tensor(2**24 + 1), torch.tensor(0.5)]).batch(2))
    assert (batch.dtype, batch.tolist()) == (torch.float64, [2**24 + 1, 0.5])
    assert only(source([torch.tensor(2), torch.tensor(0.5)]).batch(2)).dtype == torch.float32
    assert only(slices([[torch.tensor(1), torch.tensor(2)]])).dtype == np.int64


def test_nullable_integers_are_not_rounded():
    ids = [2**60 + 1, None, 3]
    for dataset in (slices(pa.array(ids)), ds.ArrowDataset(pa.table({"x": ids}), shuffle=False)):
        assert python(only(dataset.batch(3))) == ids
    assert python([row for (row,) in rows_of(slices(pa.array([ids, [1]])))]) == [ids, [1]]


@pytest.mark.slow
def test_pandas_columns_are_not_rounded():
    pandas = pytest.importorskip("pandas")
    assert python(only(slices(pandas.Series([2**60 + 1, None], dtype="Int64")).batch(2))) == [2**60 + 1, None]
    assert python(only(slices(pandas.DataFrame({"id": [2**60 + 1], "score": [0.5]})))) == [2**60 + 1, 0.5]


def test_concatenate_keeps_values_and_masks():
    assert promotion.concatenate([np.array([1]), np.array([BIG + 1], "u8")]).tolist() == [1, BIG + 1]
    assert promotion.concatenate([np.array([-1]), np.array([BIG + 1], "u8")]).tolist() == [-1, BIG + 1]
    assert promotion.concatenate([np.array([1]), np.ma.masked_equal([2, 3], 3)]).tolist() == [1, 2, None]


def test_a_cast_refuses_what_would_wrap():
    for value, dtype in [(np.int64(2**31), "i4"), (np.array([-1]), "u8"), (np.nan, "i8"), (1e6, "f2")]:
        with pytest.raises(OverflowError, match="do not fit in"):
            promotion.cast(value, dtype)
    assert promotion.cast([2**64 - 1, 1], "u8").tolist() == [2**64 - 1, 1]
    assert promotion.cast(np.ma.masked_invalid([2.5, np.nan]), "i1").tolist() == [2, None]


# Padding


@pytest.mark.parametrize(
    ("dtype", "fill", "wider"),
    [("u1", -100, "i2"), ("u1", np.int64(256), "i2"), ("u8", -1, "i8"), ("?", -1, "i1"), ("i4", np.inf, "f8"),
     ("f2", -1e9, "f4"), ("i8", BIG, "u8"), ("u1", 255, "u1"), ("i4", 0.0, "i4"), ("f4", -np.inf, "f4")],
)  # fmt: skip
def test_a_pad_value_outside_the_type_widens_it(dtype, fill, wider):
    rows = [np.ones(2, dtype), np.ones(1, dtype)]
    for batch in (padded(rows, fill=fill), np.stack([transforms.PadEnd([2], fill)(row) for row in rows])):
        assert (batch.dtype, batch.tolist()) == (np.dtype(wider), [[1, 1], [1, python(fill)]])


def test_padding_changes_neither_values_nor_the_pad(caplog):
    assert padded([[BIG + 1, BIG], [BIG]], fill=-1).tolist() == [[BIG + 1, BIG], [BIG, -1]]
    assert padded([[2**53 + 1, 1], [1]], fill=np.inf).tolist() == [[2**53 + 1, 1], [1, np.inf]]
    assert padded([np.array([b"a"])], [2], b"<pad>").tolist() == [[b"a", b"<pad>"]]
    assert not caplog.records
    rows_of(source([[1]] * 3).padded_batch(1, pad_info={"x": ([2], 2.5)}))
    assert caplog.text.count("2.5 loses its fraction") == 1


def test_parquet_boxes_with_empty_and_missing_rows_are_padded(backend, tmp_path):
    box, none = [1.0, 2, 3, 4], [-1.0] * 4
    boxes = pa.array([[], [box, box], None, [box], [], []], pa.list_(pa.list_(pa.float32())))
    parquet.write_table(pa.table({"x": boxes}), tmp_path / "a.parquet")
    dataset = ds.ParquetDataset(tmp_path, shuffle=False).padded_batch(4, pad_info={"x": ([None, 4], -1)})
    (first,), (second,) = rows_of(dataset)
    assert first.tolist() == [[none, none], [box, box], [none, none], [box, none]]
    assert (first.dtype, second.dtype, second.shape) == (np.float32, np.float32, (2, 0, 4))


def test_empty_and_missing_rows_are_all_padding():
    assert padded([[], [[1, 2]], None]).tolist() == [[[0, 0]], [[1, 2]], [[0, 0]]]
    assert padded([np.empty((0, 4), "f4"), []]).shape == (2, 0, 4)
    assert padded([None, None], [2], -1).tolist() == [[-1, -1]] * 2
    assert padded([None, ["a"], []], fill="-").tolist() == [["-"], ["a"], ["-"]]
    assert padded([[1, None], [2]], fill=9).tolist() == [[1, None], [2, 9]]
    assert python(only(source([1, None]).padded_batch(2, pad_info={}))) == [1, None]
    with pytest.raises(RuntimeError, match=r"mix \[1, 2\] dimensions"):
        padded([[1], [[1]]])


# Text


def test_one_long_line_does_not_widen_its_batch(backend):
    """ray#46293"""
    lines = ["x" * 3_000_000, *(f"line {n}" for n in range(511))]
    (long,), (ordinary,) = rows_of(source(lines).batch(256))
    assert (long.dtype, ordinary.dtype) == (object, "U8")
    assert [*long, *ordinary] == lines


def test_one_long_value_widens_nothing_else():
    long, short = "x" * 300_000, ["a"] * 255
    assert only(source([long.encode(), *[b"a"] * 255]).batch(256)).dtype == object
    assert only(source([{"a": each} for each in (long, *short)]).batch(256))["a"].dtype == object
    assert only(slices([[long, *short]])) == [long, *short]
    rows = [[long], *[["a"]] * 255]
    for batch in (only(source(rows).batch(256)), padded(rows), padded([[long], short])):
        assert (batch.dtype, batch[0, 0], batch[1, 0]) == (object, long, "a")
    assert padded([[long], short])[0, 1] == ""


# Masked arrays


def masked(shape, dtype="i4"):
    data = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    return np.ma.MaskedArray(data, data % 5 == 1, fill_value=99)


def test_a_mask_is_kept_from_source_to_batch(backend):
    """jax#13795"""
    data = masked((6, 2))
    batch = only(slices(data).map(lambda x: x + x).filter(lambda x: True).batch(6))
    assert (batch.tolist(), batch.dtype, batch.fill_value) == ((data + data).tolist(), data.dtype, 99)


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_a_mask_is_kept_on_every_path(shape):
    data = masked(shape)
    for dataset in (
        slices(data).batch(6),
        slices(list(data)).batch(6),
        source(data).batch(6),
        slices(data).padded_batch(6, pad_info={}),
        slices(data.data).map(lambda x: data, batched=True).batch(6),
        slices(data).map(transforms.TypeCast("float32")).batch(6),
        source([list(data)]).batch(1).map(lambda x: x[0]),
    ):
        assert only(dataset).tolist() == data.tolist()
    with slices(data).batch(6).create_arrow_iterator() as batches:
        assert next(batches)["x"].to_pylist() == data.tolist()


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("dtype", ["u1", "i1", "f2", "?", "U1", "M8[D]", "O"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_mask_is_kept_whatever_the_type(dtype, shape):
    """NumPy's default fill value does not fit the small types."""
    data = np.ma.MaskedArray(np.arange(4).astype(dtype), [0, 1, 0, 0]).reshape(shape)
    batch = only(slices(data).batch(4))
    assert (batch.dtype, batch.tolist()) == (data.dtype, data.tolist())


def test_padding_is_not_masked():
    assert padded([masked((3,)), [7]], fill=-1).tolist() == [[0, None, 2], [7, -1, -1]]


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_a_mask_moves_with_its_pixels(dtype):
    image = masked((4, 6, 3), dtype)
    chain = transforms.Compose([vision.HorizontalFlip(), vision.Rescale(2, 0), vision.HWC2CHW()])
    assert chain(image).tolist() == (image[:, ::-1] * 2).transpose(2, 0, 1).tolist()
    crop = vision.RandomCrop(2)(image)
    np.testing.assert_array_equal(crop.mask, crop.filled(1) % 5 == 1)
    blended = vision.Resize((1, 2))(np.ma.MaskedArray(np.full((1, 4), 9, dtype), [[1, 0, 0, 0]]))
    assert blended.tolist() == [[None, 9]]
    with pytest.raises(TypeError, match=r"OneHot cannot keep.*filled"):
        transforms.OneHot(3)(masked((2,)))


# Arrow's types


def test_an_int96_date_just_past_the_range_of_nanoseconds_is_kept(tmp_path):
    late = datetime.datetime(2553, 7, 23, 2, 38, 38, 709557)  # in nanoseconds, it wraps round to 1969
    parquet.write_table(
        pa.table({"at": [late]}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True
    )
    assert rows_of(ds.ParquetDataset(tmp_path))[0][0].item() == late


def test_int96_timestamps_keep_their_range_and_their_nanoseconds(tmp_path):
    far, near = datetime.datetime(9999, 12, 31), datetime.datetime(1969, 1, 2, 3, 4, 5, 6)
    columns = {
        "at": [far, near, None, datetime.datetime(1, 1, 1)],
        "list": [[near, far], [near], [], None],
        "struct": [{"at": far}, {"at": near}, None, {"at": None}],
        "fine": np.array([1, -1, 3, 4], "M8[ns]"),
        "map": pa.array([[("k", far)], [], [], []], pa.map_(pa.string(), pa.timestamp("us"))),
    }
    parquet.write_table(pa.table(columns), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    dataset = ds.ParquetDataset(tmp_path, shuffle=False)
    rows = rows_of(dataset)
    assert (rows[0][1].tolist(), rows[0][2]["at"].item(), rows[0][4]) == ([near, far], far, [("k", far)])
    assert (rows[1][0].dtype, rows[1][0]) == ("M8[ns]", np.datetime64(near))
    assert [row[3].item() for row in rows] == [1, -1, 3, 4]
    assert rows[3][0].item() == datetime.datetime(1, 1, 1)
    assert only(dataset.project(["at"]).take(2).batch(2)).tolist() == [far, near]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pa.list_(pa.string_view()), [["a", None], None, [], ["b" * 40]]),
        (pa.large_list(pa.binary_view()), [None, [b"a"]]),
        (pa.list_(pa.string_view(), 1), [["a"], None, ["b"]]),
        (pa.struct({"a": pa.string_view(), "b": pa.int8()}), [{"a": "x", "b": 1}, None]),
        (pa.list_(pa.struct({"a": pa.string_view()})), [[{"a": "x"}, None], None]),
        (pa.list_view(pa.int64()), [[2**60 + 1, None], None, [1]]),
        (pa.list_(pa.uint64(), 2), [[BIG + 1, 1], None, [2, 3]]),
        (pa.string_view(), ["a", None]),
        (pa.time64("ns"), [datetime.time(1, 2), None]),
    ],
)
def test_nullable_arrow_types_read_as_their_values(tmp_path, kind, values):
    table = pa.table({"x": pa.array(values, kind)})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    for data in (table, tmp_path):
        assert [python(row[0]) for row in rows_of(ds.ArrowDataset(data, shuffle=False))] == values


def test_views_in_a_dictionary_and_fine_times_are_read():
    words = pa.DictionaryArray.from_arrays([1, None], pa.array(["a", "b"], pa.string_view()))
    table = pa.table({"word": words, "time": pa.array([1001, None], pa.time64("ns"))})
    assert rows_of(ds.ArrowDataset(table, shuffle=False)) == [["b", np.timedelta64(1001, "ns")], [None, None]]


# collate_fn


def collated(function, **options):
    dataset = ds.NumpySlicesDataset({"a": [1, 2], "b": [3, 4]}, shuffle=False)
    with dataset.batch(2, collate_fn=function, **options).create_dict_iterator(output_numpy=True) as batches:
        return {name: python(value) for name, value in next(batches).items()}


def test_the_dict_of_a_collate_function_is_the_batch(backend):
    assert collated(lambda a, b: {"sum": np.add(a, b), "rows": 2}) == {"sum": [4, 6], "rows": 2}


def test_nothing_that_a_collate_function_returns_is_dropped():
    assert list(collated(lambda a, b: {"more": 0, "b": b, "a": a})) == ["a", "b", "more"]
    assert collated(lambda a, b: np.add(a, b)) == {"a": [4, 6]}
    assert collated(lambda a, b: {0: "x"}) == {"a": {0: "x"}}
    assert collated(lambda a, b: {"k": "x"}, output_columns="all") == {"all": {"k": "x"}}
    with pytest.raises(RuntimeError, match="3 values for the 2 columns"):
        collated(lambda a, b: (a, b, a))


def test_later_ops_can_name_the_columns_of_a_collate_function():
    dataset = ds.NumpySlicesDataset({"a": [1, 2], "b": [3, 4]}, shuffle=False)
    dataset = dataset.batch(2, collate_fn=lambda a, b: {"sum": np.add(a, b)})
    assert dataset.get_col_names() == ["sum"]
    assert only(dataset.map(lambda x: -x, "sum")).tolist() == [-4, -6]


# Other ops


def test_pack_keeps_values_and_masks():
    rows = [np.array([1]), np.array([BIG + 1], "u8"), np.ma.masked_equal([2, 3], 3)]
    assert only(source(rows).pack("x", 4)).tolist() == [1, BIG + 1, 2, None]


def test_a_missing_row_goes_in_the_first_bucket():
    assert only(source([None, [1]]).bucket_batch_by_length("x", [5], [2, 2])).tolist() == [[0], [1]]


def test_column_types_do_not_wrap():
    with pytest.raises(RuntimeError, match="do not fit in int32"):
        rows_of(ds.GeneratorDataset([(np.int64(2**31),)], "x", column_types=[np.int32]))


def test_a_framework_is_not_given_masked_values_as_data():
    with pytest.raises(TypeError, match="filled"):
        each_array({"x": masked((3,))}, np.array)
