import numpy as np
import pyarrow as pa
import pytest
from support import numbers, plain, rows_of

import mdpipe as ds
from mdpipe.dataset._arrow import record_batch


@pytest.fixture(autouse=True)
def in_process():
    ds.config.set_debug_mode(True)


def batches_of(dataset, *arguments):
    with dataset.create_arrow_iterator(*arguments) as batches:
        return list(batches)


def test_held_batches_read_back_as_the_dataset(backend):
    data = {
        "image": np.arange(10 * 3 * 2**14, dtype=np.float32).reshape(10, 3, -1),
        "text": list("abcdefghié"),
    }
    dataset = ds.NumpySlicesDataset(data, shuffle=False)
    batches = batches_of(dataset.batch(4))
    assert [batch.num_rows for batch in batches] == [4, 4, 2]
    assert batches[0].schema.types == [pa.fixed_shape_tensor(pa.float32(), (3, 2**14)), pa.string()]
    ds.config.set_debug_mode(True)
    again = ds.ArrowDataset(pa.Table.from_batches(batches), shuffle=False)
    assert plain(rows_of(again)) == plain(rows_of(dataset))


def test_numbers_are_not_copied():
    images, labels = np.ones((4, 2, 3), np.float16), np.arange(4)
    batch = record_batch(True, ("image", "label"), (images, labels))
    assert [column.buffers()[-1].address for column in batch.columns] == [
        images.ctypes.data,
        labels.ctypes.data,
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([True, False], [True, False]),
        (["a\0b", ""], ["a\0b", ""]),
        ([b"\0a", b"b\0"], [b"\0a", b"b\0"]),
        ([None, "a"], [None, "a"]),
        ([np.zeros(0), np.zeros(0)], [[], []]),
        ([np.array(1, ">i4"), np.array(2, ">i4")], [1, 2]),
        ([np.array(["a", "b"]), np.array(["c", "d"])], [["a", "b"], ["c", "d"]]),
        (
            [{"id": 1, "boxes": np.ones((1, 2))}, {"id": 2, "boxes": np.ones((0, 2))}],
            [{"id": 1, "boxes": [[1, 1]]}, {"id": 2, "boxes": []}],
        ),
    ],
)
def test_values(rows, expected):
    dataset = ds.GeneratorDataset(rows, "x", shuffle=False)
    assert [batch["x"].to_pylist() for batch in batches_of(dataset)] == [[each] for each in expected]
    assert [batch["x"].to_pylist() for batch in batches_of(dataset.batch(2))] == [expected]


def test_columns_are_chosen_and_ops_after_batch_keep_its_rows():
    dataset = numbers(3).map(lambda x: (x, object()), "x", ["x", "odd"]).batch(2).map(lambda x: x + 1)
    assert [batch.to_pydict() for batch in batches_of(dataset, "x")] == [{"x": [1, 2]}, {"x": [3]}]
    with pytest.raises(TypeError, match="column 'odd' has no Arrow form"):
        batches_of(dataset)


def test_columns_of_different_lengths_are_refused():
    dataset = numbers(4).batch(2, collate_fn=lambda x: (x, x[:1]), output_columns=["a", "b"])
    with pytest.raises(ValueError, match="'a': 2, 'b': 1"):
        batches_of(dataset)
