"""The runtime's shape: real processes, real Arrow in shared memory, and pools and rings that change."""

import os
import random

import numpy as np
import psutil
import pyarrow as pa
import pytest
from fixture_files import write_cifar10
from support import alive, debug_mode, digest, first_column, numbers, rows_of, wait_until

import mdpipe as ds
from mdpipe import transforms, vision


def modelzoo(folder, workers=None, size=48):
    dataset = ds.Cifar10Dataset(folder, "train", num_parallel_workers=workers)
    dataset = dataset.map(transforms.TypeCast(np.int32), "label", num_parallel_workers=workers)
    operations = [
        vision.RandomCrop((32, 32), (4, 4, 4, 4)),
        vision.RandomHorizontalFlip(0.5),
        vision.Resize((size, size)),
        lambda image: image + np.random.randint(3, dtype=np.uint8) + ds.rng().integers(3, dtype=np.uint8),
        vision.Rescale(1 / 255, 0),
        vision.Normalize((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
        vision.HWC2CHW(),
    ]
    dataset = dataset.map(operations, "image", num_parallel_workers=workers)
    return dataset.batch(8, drop_remainder=True, num_parallel_workers=workers)


@pytest.fixture
def cifar(tmp_path):
    write_cifar10(tmp_path, 200)
    return tmp_path


def test_workers_give_way_to_the_trainer_and_the_supervisor():
    own = os.sched_getscheduler(0)
    dataset = numbers(8).map(lambda x: [os.sched_getscheduler(0), os.nice(0)])
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        assert next(iterator)[0].tolist() == [os.SCHED_BATCH if own == os.SCHED_OTHER else own, os.nice(0)]
        assert os.sched_getscheduler(iterator.stats().supervisor_pid) == own
    assert os.sched_getscheduler(0) == own


def segment_path(iterator):
    pid = iterator.stats().supervisor_pid
    paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return next(path for path in paths if "mdpipe-rings" in os.readlink(path))


def resident_bytes(iterator):
    """By the kernel's count, not the ledger's."""
    return os.stat(segment_path(iterator)).st_blocks * 512


def test_each_op_has_its_own_processes_and_the_supervisor_is_none_of_them(cifar):
    with modelzoo(cifar).create_tuple_iterator(output_numpy=True) as iterator:
        image, label = next(iterator)
        wait_until(lambda: all(len(op.pids) == 2 for op in iterator.stats().ops))
        stats = iterator.stats()
        pids = [stats.supervisor_pid, os.getpid(), *(pid for op in stats.ops for pid in op.pids)]
        assert [op.name for op in stats.ops] == [
            "CifarOp(ID:5)",
            "MapOp(ID:4)",
            "MapOp(ID:3)",
            "BatchOp(ID:2)",
        ]
        assert len(set(pids)) == 10
        assert all(map(alive, pids))
    assert (image.shape, image.dtype, label.dtype) == ((8, 3, 48, 48), np.float32, np.int32)
    assert [pid for pid in pids if alive(pid)] == [os.getpid()]


def test_a_map_runs_in_its_pool_and_workers_persist_across_epochs():
    dataset = numbers(20).map(lambda x: os.getpid(), num_parallel_workers=1)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        seen = {int(pid) for _ in range(3) for (pid,) in iterator}
        assert seen == set(iterator.stats().ops[1].pids)


def test_a_slot_reads_back_with_pyarrow_as_a_record_batch():
    images = np.arange(2 * 300 * 300, dtype=np.float32).reshape(2, 300, 300)
    dataset = ds.NumpySlicesDataset({"image": images}, shuffle=False).take(1)
    # One epoch: the next would be writing the same bytes to another slot while the segment is read.
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        (held,) = next(iterator)
        with open(segment_path(iterator), "rb") as file:
            shared = file.read()
    body = shared.index(held.tobytes())
    message = shared.rindex(b"\xff\xff\xff\xff", 0, body)
    batch = pa.ipc.open_stream(shared[shared.rindex(b"\xff\xff\xff\xff", 0, message) :]).read_next_batch()
    batch.validate(full=True)
    assert body % 64 == 0
    assert batch.schema.field("image").type == pa.fixed_shape_tensor(pa.float32(), (300, 300))
    np.testing.assert_array_equal(batch.column("image").to_numpy_ndarray(), images[:1])


def test_pools_and_rings_grow_and_shrink_in_pids_and_in_bytes():
    ds.config._set(chunk_units=1)
    dataset = numbers(100).repeat().map(lambda x: np.full(1 << 19, x), num_parallel_workers=1)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:

        def op():
            return iterator.stats().ops[1]

        values = [int(next(iterator)[0][0]) for _ in range(10)]
        small = resident_bytes(iterator)
        iterator.resize("MapOp(ID:2)", num_parallel_workers=4, prefetch_size=24)
        wait_until(lambda: len(op().pids) == 4 and resident_bytes(iterator) > small + (48 << 20))
        grown, large = op(), resident_bytes(iterator)
        iterator.resize("MapOp(ID:2)", num_parallel_workers=1, prefetch_size=1)
        values += [int(next(iterator)[0][0]) for _ in range(90)]
        wait_until(lambda: sum(map(alive, grown.pids)) == 1 and resident_bytes(iterator) < large / 2)
        assert op().shared_bytes < grown.shared_bytes / 2
    assert values == list(range(100))


def test_one_seed_gives_the_same_bytes_however_it_runs(cifar):
    ds.config.set_seed(7)
    with debug_mode():
        expected = digest(rows_of(modelzoo(cifar), epochs=2))
    assert digest(rows_of(modelzoo(cifar, workers=1), epochs=2)) == expected
    assert digest(rows_of(modelzoo(cifar, workers=5), epochs=2)) == expected
    chance, rows = random.Random(1), []
    with modelzoo(cifar).create_tuple_iterator(output_numpy=True) as iterator:
        names = [op.name for op in iterator.stats().ops]
        for _ in range(2):
            for row in iterator:
                rows.append(row)
                iterator.resize(chance.choice(names), chance.randint(1, 4), chance.randint(1, 5))
    assert digest(rows) == expected
    ds.config.set_seed(8)
    with debug_mode():
        assert digest(rows_of(modelzoo(cifar), epochs=2)) != expected


def test_each_row_comes_once_an_epoch_in_a_new_order(backend):
    dataset = numbers(500, shuffle=True, num_parallel_workers=3).map(lambda x: x, num_parallel_workers=3)
    values = first_column(dataset, epochs=3)
    epochs = [tuple(values[start : start + 500]) for start in (0, 500, 1000)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(500))] * 3
    assert len(set(epochs)) == 3


def test_columns_that_an_op_leaves_alone_are_not_copied():
    data = {"image": np.ones((64, 1 << 17), np.uint8), "label": np.arange(64)}
    dataset = ds.NumpySlicesDataset(data).map(lambda label: label + 1, "label")
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        assert sum(int(image.sum()) for image, _ in iterator) == 64 << 17
        assert iterator.stats().ops[1].shared_bytes < 1 << 19


def test_an_aligned_batch_is_not_copied_though_its_source_was_ragged():
    ds.config._set(chunk_units=4)
    dataset = ds.GeneratorDataset([(np.ones(n), n) for n in range(1, 65)], ["a", "n"])
    with dataset.map(lambda a: np.zeros(1 << 15)).batch(4).create_tuple_iterator() as iterator:
        assert len(list(iterator)) == 16
        assert iterator.stats().ops[-1].shared_bytes == 0


def test_one_supervisor_serves_all_pipelines_and_loads_no_numpy():
    with numbers(4).create_tuple_iterator() as first, numbers(5).create_tuple_iterator() as second:
        assert (len(list(first)), len(list(second))) == (4, 5)
        pid = first.stats().supervisor_pid
        assert second.stats().supervisor_pid == pid
        assert not any("numpy" in each.path for each in psutil.Process(pid).memory_maps())


@pytest.mark.parametrize("side", [8, 300], ids=["small rows", "rows that meet the byte limit"])
def test_each_function_is_called_once_a_row_between_built_in_transforms(tmp_path, side):
    def logged(name, function):
        def call(x):
            with open(tmp_path / name, "ab") as file:
                file.write(b".")
            return function(x)

        return call

    ragged = logged("first", lambda x: np.full((9 + x % 5, 9, 3), x % 251, np.uint8))
    operations = [ragged, ds.vision.Resize((side, side)), logged("second", np.copy), ds.vision.HWC2CHW()]
    dataset = numbers(1500).map(operations).map(lambda image: image[0, 0, 0])
    assert first_column(dataset) == [x % 251 for x in range(1500)]
    assert [(tmp_path / name).stat().st_size for name in ("first", "second")] == [1500, 1500]


def test_a_bucket_measures_each_row_once():
    calls = []
    rows = numbers(12).map(lambda x: np.arange(x % 4 + 1))
    dataset = rows.bucket_batch_by_length(
        "x", [3, 6], [2, 2, 2], lambda x: calls.append(0) or len(x), {"x": ([None], 0)}, True
    )
    ds.config.set_debug_mode(True)
    assert [np.shape(batch) for batch in first_column(dataset)] == [(2, 2), (2, 5)] * 3
    assert len(calls) == 12
