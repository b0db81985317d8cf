"""Held batches are the holder's, and rings stay within their budget."""

import os
import re

import numpy as np
import psutil
import pytest
from fault_support import full_crew, kill, resident_bytes, rings_path, take, template_of, warnings
from support import numbers, wait_until

import mdpipe as ds
from mdpipe._readers.packed import PackedStrings
from mdpipe.sources._base import IndexedSource

MIB = 1 << 20


def large_batches(count):
    return numbers(2 * count).map(lambda x: np.full(1 << 14, x)).batch(2)


def expected_batch(number):
    return np.repeat([[2 * number], [2 * number + 1]], 1 << 14, axis=1)


@pytest.mark.parametrize("kind", ["slices", pytest.param("tensors", marks=pytest.mark.slow)])
def test_a_hundred_held_batches_stay_intact_at_depth_two(kind):
    """DALI#1375"""
    wrap = pytest.importorskip("torch").from_numpy if kind == "tensors" else lambda batch: batch[:, 5::7]
    ds.config.set_prefetch_size(2)
    with large_batches(300).create_tuple_iterator(output_numpy=True) as iterator:
        held = {n: wrap(batch) if n % 2 else batch for n, (batch,) in enumerate(iterator) if n % 3 == 0}
    assert len(held) == 100
    for number, batch in held.items():
        np.testing.assert_array_equal(batch, (wrap if number % 2 else np.asarray)(expected_batch(number)))
        batch += 1  # it is still writable


def test_a_held_batch_outlives_a_dead_template_and_keeps_only_its_own_memory():
    with large_batches(200).create_tuple_iterator(output_numpy=True) as iterator:
        take(iterator, 20)
        (held,) = next(iterator)
        with open(rings_path(iterator), "rb") as rings, numbers(1).create_tuple_iterator():
            before = resident_bytes(rings.fileno())
            kill(template_of(iterator))
            assert sum(1 for _ in iterator) == 179
            wait_until(lambda: resident_bytes(rings.fileno()) < before)
    np.testing.assert_array_equal(held, expected_batch(20))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_of_the_trainer_keeps_its_batch_while_the_trainer_goes_on():
    with large_batches(400).create_tuple_iterator(output_numpy=True) as iterator:
        take(iterator, 30)
        (batch,) = next(iterator)
        waits, wakes = os.pipe()
        if not (pid := os.fork()):
            os.close(wakes)
            os.read(waits, 1)
            os._exit(int(not np.array_equal(batch, expected_batch(30))))
        try:
            batch[:] = -1
            del batch
            assert sum(1 for _ in iterator) == 369
        finally:
            os.close(wakes)
            os.close(waits)
        assert os.waitpid(pid, 0)[1] == 0


def test_a_row_past_the_budget_is_an_error_with_the_bytes_needed_and_allowed():
    """pytorch#5040"""
    ds.config.set_memory_budget(64 * MIB)
    dataset = numbers(600).map(lambda x: np.zeros(200_000_000 if x == 500 else 9, np.uint8))
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        take(iterator, 500)
        with pytest.raises(ds.PipelineError, match=r"on row 500.*allows 67,108,864") as caught:
            next(iterator)
    assert int(re.search(r"needs ([\d,]+) bytes", str(caught.value))[1].replace(",", "")) >= 200_000_000


@pytest.mark.parametrize("portable", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_rings_stay_within_the_budget_when_rows_jump_in_size(portable, monkeypatch):
    monkeypatch.setenv("MDPIPE_PORTABLE", portable)
    ds.config.set_memory_budget(48 * MIB)
    ds.config.set_prefetch_size(16)
    dataset = numbers(448).map(lambda x: np.full(1000 if x < 400 else MIB // 2, x), num_parallel_workers=4)
    with dataset.map(np.negative).batch(2).create_tuple_iterator(output_numpy=True) as iterator:
        path, got, most = rings_path(iterator), [], 0
        for (batch,) in iterator:
            got += batch[:, -1].tolist()
            most = max(most, resident_bytes(path))
    assert got == [-x for x in range(448)]
    assert 8 * MIB < most <= (48 + 2 * 9) * MIB  # the trainer holds two batches at most, outside the budget


def test_a_batch_that_cannot_fit_is_an_error_and_not_a_hang(caplog):
    ds.config.set_memory_budget(16 * MIB)
    dataset = numbers(64).map(lambda x: np.zeros(MIB, np.uint8)).batch(32)
    with pytest.raises(ds.PipelineError, match=r"needs [\d,]+ bytes.*allows 16,777,216"):
        list(dataset.create_tuple_iterator())
    assert warnings(caplog, "A worker") == []


def test_workers_persist_and_an_epochs_first_batch_is_ready_before_it_is_asked_for():
    """pytorch#158704"""
    with numbers(12).map(abs).batch(4).create_tuple_iterator(output_numpy=True) as iterator:
        pids = [op.pids for op in full_crew(iterator)]
        for epoch in range(1, 51):
            take(iterator, 3)
            wait_until(lambda epoch=epoch: iterator.stats().ops[-1].rows > 3 * epoch)  # the slow consumer
            assert next(iterator, None) is None
        assert [op.pids for op in iterator.stats().ops] == pids


@pytest.mark.slow
def test_an_index_of_two_million_paths_is_in_memory_once(tmp_path):
    """pytorch#5902. The listing is simulated: all its paths are spellings of one file's."""
    (tmp_path / "class").mkdir()
    (tmp_path / "class" / "a.jpg").write_bytes(b"x")

    reader, count, path = (
        ds.ImageFolderDataset(tmp_path)._reader,
        2_000_000,
        b"class/" + b"./" * 20 + b"a.jpg",
    )
    reader._paths, reader._ends = PackedStrings([path] * count), np.array([count])
    dataset = IndexedSource(reader, "ImageFolderOp", 10_000, 8, True, None, None, None)
    with dataset.batch(100).create_tuple_iterator(output_numpy=True) as iterator:
        workers, totals = [psutil.Process(pid) for pid in full_crew(iterator)[0].pids], []
        for _ in range(3):
            assert sum(len(labels) for _, labels in iterator) == 10_000
            totals.append(sum(worker.memory_full_info().pss for worker in workers))
        index = [each for worker in workers for each in worker.memory_maps() if "mdpipe-ops" in each.path]
    index_bytes = reader._paths.data.nbytes + reader._paths.bounds.nbytes
    assert index_bytes / 2 < sum(each.pss for each in index) < index_bytes + MIB
    assert totals[2] < 2 * index_bytes + 8 * 8 * MIB
    assert totals[2] - totals[1] < index_bytes / 8
