"""What an actor does with a plan, without Ray: fused ops and wire_chunks give the rows of a plain run."""

import contextlib
import pickle
import random
import sys

import numpy as np
import pyarrow as pa
import pytest
import random_pipelines
from support import debug_mode, numbers, plain

import mdpipe as ds
from mdpipe._plan.settings import Settings
from mdpipe._runtime.ray.fused import FusedRunner
from mdpipe._runtime.ray.placement import fuse
from mdpipe._runtime.ray.wire import Packer
from mdpipe._runtime.trainer.inline import InlineBackend
from mdpipe._shm.columns import Dense
from mdpipe._shm.row_batch import RowBatch
from mdpipe.dataset import _launch
from mdpipe.dataset._graph import make_plan


class ActorsInline(InlineBackend):
    """Tasks of random sizes and limits, whose results make the trip through wire_chunks."""

    def __init__(self, plan, ops):
        super().__init__(*fuse(plan, ops))
        self._chance = random.Random(0)

    def start(self, cursor, stop_epoch):
        super().start(cursor, stop_epoch)
        self._host.ops.extend(self._ops[len(self._plan.stages) :])

    def _do(self, stage, task):
        packer = Packer()
        work = task.spec()._replace(max_bytes=self._chance.choice([100, 1 << 30]))
        job = FusedRunner(self._host).run(stage.node, work, packer.allocate, lambda block: block)
        stage.chunk_units = self._chance.choice([1, 3, 16])
        wire_chunks = pickle.loads(pickle.dumps(packer.pack(job.row_batches)))
        return job.result([(each.rows, each.nbytes, (), each.open()) for each in wire_chunks])


def story(dataset, state=None):
    """The rows, the state before each, and how it ended."""
    rows, states = [], []
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        if state is not None:
            iterator.load_state_dict(state)
        try:
            while True:
                states.append(iterator.state_dict())
                rows.append(plain(next(iterator)))
        except StopIteration:
            return rows, states, None
        except ds.PipelineError as error:
            return rows, states, (error.op, error.row)


@pytest.fixture
def as_actors(monkeypatch):
    @contextlib.contextmanager
    def patched():
        with monkeypatch.context() as patch:
            patch.setattr(_launch, "InlineBackend", ActorsInline)
            yield

    with debug_mode():
        ds.config.set_seed(3)
        yield patched


@pytest.mark.parametrize("mode", [None, "RETURN", "REPLACE", "SKIP"])
def test_random_pipelines_give_the_same_rows_errors_and_states(as_actors, mode):
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode[mode or "RETURN"])
    ds.config.set_max_bad_row_share(1)
    for seed in range(12):
        dataset = random_pipelines.build(seed, bad_rows=mode is not None)
        rows, states, end = story(dataset)
        middle = len(rows) // 2
        with as_actors():
            remote_rows, remote_states, remote_end = story(dataset.distribute())
            assert (remote_rows, remote_end) == (rows, end), seed
            assert story(dataset.distribute(), states[middle])[0] == rows[middle:], seed
        assert story(dataset, remote_states[middle])[0] == rows[middle:], seed


def test_a_short_last_batch_survives_the_batch_that_was_packed_in_place(as_actors):
    dataset = numbers(7).map(lambda x: np.full(1 << 14, x + 1)).batch(2)
    expected = story(dataset)[0]
    with as_actors():
        assert story(dataset.distribute())[0] == expected
    packer = Packer()
    array = packer.allocate((3, 1 << 14), np.dtype(np.int64))
    array[...] = 5
    block = RowBatch.of(np.zeros((3, 4), np.uint64), ("x",), [Dense(array)])
    wire_chunks = packer.pack([block.slice(0, 2), block.slice(2, 3)])
    assert [np.unique(each.open().column("x").array).tolist() for each in wire_chunks] == [[5], [5]]


def test_a_parcel_holds_arrow_record_batches_and_little_else():
    packer = Packer()
    array = packer.allocate((8, 300, 300), np.dtype(np.float32))
    array[...] = np.arange(300)
    (wire_chunk,) = packer.pack([RowBatch.of(np.zeros((2, 4), np.uint64), ("image",), [Dense(array[:2])])])
    sent = max(wire_chunk.batches.values(), key=len)
    assert np.shares_memory(sent, array)
    assert sum(map(len, wire_chunk.batches.values())) < array[:2].nbytes + 4096
    data = sent.tobytes()
    message = data.rindex(b"\xff\xff\xff\xff", 0, data.index(array[0].tobytes()))
    (batch,) = pa.ipc.open_stream(data[data.rindex(b"\xff\xff\xff\xff", 0, message) :])
    np.testing.assert_array_equal(batch.column("image").to_numpy_ndarray(), array[:2])


def pools(dataset):
    plan, _ = fuse(*make_plan(dataset._node, Settings(), 1))
    return [
        "+".join(each.name.partition("Op")[0] for each in (*node.includes, node)) + "@ray" * node.remote
        for node in plan.stages
    ]


def test_which_ops_share_a_pool():
    source = numbers(9).map(abs)
    assert pools(source.rename("x", "y").map(abs).batch(2).distribute().map(abs)) == [
        "Generator+Map+Map+Batch@ray",
        "Map",
    ]
    assert pools(source.filter(bool).shuffle(4).distribute().batch(2)) == [
        "Generator+Map+Filter@ray",
        "Shuffle@ray",
        "Batch",
    ]
    assert pools(source.map(abs, max_workers=2).batch(2).distribute()) == [
        "Generator+Map@ray",
        "Map@ray",
        "Batch@ray",
    ]
    assert pools(source.distribute().zip(source.rename("x", "y"))) == [
        "Generator+Map@ray",
        "Generator",
        "Map",
        "Zip",
    ]


@pytest.mark.parametrize(
    ("address", "error", "text"),
    [
        (6379, TypeError, "host:port"),
        ("", ValueError, "host:port"),
        ("127.0.0.1", ValueError, "host:port"),
        ("127.0.0.1:99999", ValueError, "host:port"),
        ("ray://127.0.0.1:10001", ValueError, "Ray Client"),
    ],
)
def test_a_bad_address_is_refused_at_once(address, error, text):
    with pytest.raises(error, match=text):
        numbers(4).distribute(address)


def test_two_clusters_and_a_missing_ray_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"names 127\.0\.0\.1:1 and the default"):
        (numbers(4).distribute("127.0.0.1:1") + numbers(4).distribute()).create_tuple_iterator()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"mdpipe\[ray\]"):
        numbers(4).distribute().create_tuple_iterator()
