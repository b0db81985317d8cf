"""Any value survives a hop, a row's type never depends on its neighbours, and a column has one owner."""

import dataclasses
import decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image
from support import first_column, numbers, plain, rows_of

import mdpipe as ds
from mdpipe._shm.builder import column_of
from mdpipe._shm.row_batch import RowBatch
from mdpipe._shm.writer import SlotWriter, open_row_batch

DTYPES = [
    *"?bBhHiIlLefdgFDG", ">i4", ">f8", "M8[ns]", "m8[D]", "S3", "U2", "V4", [("a", "i2"), ("b", "f4", (2,))],
]  # fmt: skip


def odd_values():
    return [
        *(
            np.arange(6).astype("u1").repeat(np.dtype(t).itemsize).view(t).reshape(2, 3)
            for t in DTYPES[-4::2]
        ),
        *(np.ones((2, 3), dtype) for dtype in DTYPES),
        np.zeros((0, 4)),
        np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1),
        np.arange(100_000)[::-2],
        np.array([{"a": 1}, None], object),
        {"boxes": np.zeros((0, 4), np.float16), "meta": {"name": "a", "ids": [1, 2.5], "big": np.ones(9000)}},
        {"other": 1},
        [[1], [2, 3]],
        [1, "a"],
        [{"a": 1}],
        "",
        "näme\0",
        "\ud800",
        b"",
        b"a\0",
        None,
        2**70,
        decimal.Decimal("1.10"),
        *("x" * size for size in (1, 1000, 300_000)),
    ]


def through_every_kind_of_hop(values):
    dataset = ds.GeneratorDataset([(value, n) for n, value in enumerate(values)], ["v", "n"], shuffle=False)
    dataset = (
        dataset.map(lambda v: (v,), "v").map(lambda n: n + 0, "n").filter(lambda n: True, "n").shuffle(5)
    )
    return [value for value, _ in sorted(rows_of(dataset), key=lambda row: row[1])]


def test_values_dtypes_and_shapes_survive(backend):
    """ray#57840"""
    values = odd_values()
    for got, value in zip(through_every_kind_of_hop(values), values, strict=True):
        assert isinstance(got, type(value))
        if getattr(value, "dtype", None) in (np.dtype("g"), np.dtype("G")):  # their padding is arbitrary
            assert (got.dtype, got.tolist()) == (value.dtype, value.tolist())
        else:
            assert plain(got) == plain(value)


def test_images_and_classes_of_the_trainer_survive(backend):
    @dataclasses.dataclass
    class Target:
        label: int

    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)).convert("P")
    assert through_every_kind_of_hop([image, Target(3)]) == [image, Target(3)]


def test_a_rows_type_does_not_depend_on_its_neighbours(backend):
    values = [1] * 300 + [2.5, True, np.float32(1), 1, np.ones(2, np.int8), [1, 2], 1]
    got = through_every_kind_of_hop(values)
    assert [plain(value) for value in got] == [plain(np.asarray(value)) for value in values]


@pytest.mark.slow
def test_torch_tensors_survive():
    torch = pytest.importorskip("torch")
    tensors = [torch.arange(6).reshape(2, 3).T, torch.ones(50_000), torch.ones(2, dtype=torch.bfloat16)]
    for got, tensor in zip(through_every_kind_of_hop(tensors), tensors, strict=True):
        assert got.dtype == tensor.dtype
        assert torch.equal(got, tensor)


class Index:
    def __index__(self):
        return 7


@pytest.mark.parametrize("last", [3, True, 2.5, 2**63, 2**70, np.int8(3), "a", None, [3]])
@pytest.mark.parametrize("first", [[1], [1, 2], []])
def test_lists_of_integers_are_arrays_whatever_their_neighbours(first, last):
    rows = [first, [1, last], [4, 5]]
    found = list(column_of(rows).views())
    assert plain(found) == plain([next(iter(column_of([row]).views())) for row in rows])
    assert plain(found[2]) == plain(np.array([4, 5]))
    assert list(found[1]) == [1, last]


def test_an_object_that_could_pass_for_an_integer_stays_an_object():
    assert isinstance(next(iter(column_of([[1, Index()]]).views()))[1], Index)


def test_a_function_may_edit_its_input_and_reuse_its_output(backend):
    scratch = np.zeros(3)

    def edit(x):
        x += 1
        scratch[:] = x
        return scratch

    data = np.zeros((50, 3)) + np.arange(50)[:, None]
    dataset = ds.NumpySlicesDataset(data, "x", shuffle=False).map(edit).filter(lambda x: x.fill(9) is None)
    assert first_column(dataset, epochs=2) == (data + 1).tolist() * 2
    assert data[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("size", [4, 100_000])
def test_the_trainer_may_edit_its_batch(backend, size):
    row = np.zeros(size)
    row.flags.writeable = False
    dataset = ds.GeneratorDataset([(row, {"a": row})] * 6, ["x", "d"]).batch(2)
    with dataset.create_tuple_iterator() as iterator:
        for x, d in (row for _ in range(3) for row in iterator):
            assert not x.any()
            assert not d["a"].any()
            x += 1
            d["a"] += 1


def test_many_small_columns_make_no_slot_after_warm_up():
    """grain#851"""
    dataset = ds.NumpySlicesDataset({f"c{n}": np.arange(64) + n for n in range(200)}, shuffle=False).batch(8)
    ds.config._set(workers=1, chunk_units=8)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        sizes = []
        for _ in range(30):
            assert [int(batch[199][0]) for batch in iterator] == list(range(199, 263, 8))
            sizes.append(iterator.stats().shared_bytes)
    assert max(sizes) <= 32 * (96 << 10)  # a few dozen slots in all, for 240 batches of 200 columns


def test_rows_from_a_kilobyte_to_200_megabytes():
    sizes = [1000, 200_000_000, 1000, 3_000_000, 1000]
    dataset = numbers(5).map(lambda x: np.full(sizes[x], x, np.uint8)).map(lambda a: a[::-1])
    assert [(len(a), a[-1]) for (a,) in rows_of(dataset)] == list(zip(sizes, range(5)))


def _arrays(dtype, rank):
    return npst.arrays(dtype, npst.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3))


def _rows(values):
    return st.lists(values, min_size=3, max_size=3)


_dtypes = st.sampled_from([np.dtype(each) for each in DTYPES if each not in ("g", "G", "V4")])
_columns = st.one_of(
    st.tuples(_dtypes, st.integers(0, 3)).flatmap(lambda form: _rows(_arrays(*form))),
    _dtypes.flatmap(lambda dtype: _arrays(dtype, 2)).map(lambda array: [array] * 3),
    _rows(st.text() | st.binary() | st.none() | st.dictionaries(st.text(), st.integers())),
    _rows(st.text()),
)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.lists(_columns, min_size=1, max_size=4), st.integers(0, 2))
def test_every_slot_is_valid_arrow_and_reads_back(columns, start):
    memory, names = np.zeros(1 << 16, np.uint8), tuple(f"c{n}" for n in range(len(columns)))
    block = RowBatch.of(np.zeros((3, 4), np.uint64), names, [column_of(values) for values in columns])
    writer = SlotWriter(lambda extent: memory, (0, len(memory)), None)
    opened = open_row_batch(writer.publish(block.slice(start, 3))[3], lambda extent: memory)
    assert [plain(list(column.copies())) for column in opened.columns()] == [
        plain(c[start:]) for c in columns
    ]
    stream = memory.tobytes()
    batch = pa.ipc.open_stream(stream[stream.index(b"\xff\xff\xff\xff") :]).read_next_batch()
    batch.validate(full=True)
    assert (batch.num_rows, batch.schema.names[1:]) == (3 - start, list(names))
