"""The memory budget holds for all pipelines, as the kernel counts it, or one warning says why not."""

import contextlib
import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fault_support import open_files, reported, segfault, take, values, warnings
from support import debug_mode, first_column, numbers, wait_until

import mdpipe as ds

MIB = 1 << 20
slow = pytest.mark.slow


others = set()


@pytest.fixture(autouse=True)
def note_other_processes():
    """Frameworks that earlier tests used leave helper processes of their own."""
    others.clear()
    others.update(psutil.Process().children(recursive=True))


def held_bytes():
    """The PSS of every process that the test began, with each ring page counted once, mapped or not."""
    total, rings, trainer = 0, {}, psutil.Process()
    for child in set(trainer.children(recursive=True)) - others:
        with contextlib.suppress(OSError, psutil.Error):
            if child.cmdline() == trainer.cmdline():  # between vfork and exec it shows the trainer's memory
                continue
            rollup = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            sizes = dict(re.findall(r"^(Pss\w*): +(\d+)", rollup, re.MULTILINE))
            total += 1024 * (int(sizes.get("Pss", 0)) - int(sizes.get("Pss_Shmem", 0)))
    for path, status in open_files(os.getpid()).items():
        with contextlib.suppress(OSError):
            if "mdpipe-" in os.readlink(path):
                rings[status.st_ino] = status.st_blocks * 512
    return total + sum(rings.values())


@contextlib.contextmanager
def sampled():
    """Gives a list that fills with measurements."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(held_bytes())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        print("peak MiB:", max(samples, default=0) // MIB)


def opened(dataset):
    return dataset.create_tuple_iterator(num_epochs=1, output_numpy=True)


def caching(mib, step_mib=4):
    cache = []

    def function(x):
        if len(cache) * step_mib < mib:
            cache.append(np.ones(step_mib * MIB, np.uint8))
        time.sleep(0.02)
        return x

    return function


@pytest.mark.parametrize("tuned", [False, pytest.param(True, marks=slow)])
def test_workers_that_each_fill_a_cache_stay_inside_the_budget(tuned, caplog):
    ds.config.set_memory_budget(384 * MIB)
    ds.config.set_enable_autotune(tuned)
    dataset = numbers(400 if tuned else 200).map(caching(80), num_parallel_workers=2 if tuned else 8)
    with sampled() as samples, opened(dataset) as iterator:
        assert values(iterator) == list(range(dataset.get_dataset_size()))
        assert 2 <= iterator.stats().ops[1].num_parallel_workers <= 5
    assert 200 * MIB < max(samples) <= 1.2 * 384 * MIB
    if not tuned:
        (said,) = warnings(caplog)
        assert "Workers are cut" in said and "MapOp" in said


@slow
def test_pinned_workers_that_outgrow_the_budget_are_named_once(caplog):
    ds.config.set_memory_budget(128 * MIB)
    dataset = numbers(60).map(caching(96, 96), num_parallel_workers=3, pinned=True)
    assert first_column(dataset) == list(range(60))
    (said,) = warnings(caplog, "cannot be kept")
    assert "3 workers of MapOp" in said and "fewer workers" in said


@slow
def test_a_shuffle_window_past_the_budget_is_named_before_the_first_row(tmp_path, caplog):
    table = pa.table({"n": np.arange(2000), "image": [bytes(110_000)] * 2000})
    pq.write_table(table, tmp_path / "images.parquet", row_group_size=50)
    del table
    ds.config.set_seed(1)
    dataset = ds.ParquetDataset(str(tmp_path / "images.parquet"))
    with opened(dataset) as iterator:
        roomy = take(iterator, 50)
    assert not warnings(caplog, "budget")
    ds.config.set_memory_budget(160 * MIB)
    with opened(dataset) as iterator:
        first = take(iterator, 1)
        before = warnings(caplog, "budget")
        assert (first + values(iterator))[:50] == roomy
    assert warnings(caplog, "budget") == before
    (said,) = before
    assert "shuffle window of ParquetOp" in said and "set_shuffle_window_bytes" in said


def text_files(folder, count):
    for number in range(count):
        (folder / f"{number}.txt").write_text("".join(f"{number} {line}\n" for line in range(30)))
    return [ds.TextFileDataset(str(folder / f"{number}.txt")) for number in range(count)]


@slow
def test_a_mix_of_a_hundred_files_fits_in_512_mib(tmp_path, caplog):
    ds.config.set_seed(2)
    dataset = ds.mix(text_files(tmp_path, 100))
    with debug_mode():
        expected = first_column(dataset)
    ds.config.set_memory_budget(512 * MIB)
    with sampled() as samples, opened(dataset) as iterator:
        assert values(iterator) == expected
        samples.append(held_bytes())
    assert max(samples) <= 512 * MIB
    assert warnings(caplog) == []


def test_ops_that_share_a_process_give_the_same_draws_through_its_death():
    ds.config.set_seed(2)
    branches = [numbers(40).map(lambda x: x + np.random.rand()).shuffle(4) for _ in range(8)]
    dataset = ds.mix(branches)
    with debug_mode():
        expected = first_column(dataset)
    ds.config.set_memory_budget(256 * MIB)
    ds.config._set(chunk_units=2)
    with opened(dataset) as iterator:
        got = take(iterator, 30)
        pids = [pid for op in iterator.stats().ops[:-1] for pid in op.pids]
        assert len(set(pids)) <= 4 < len(pids)
        os.kill(pids[0], signal.SIGKILL)
        assert got + values(iterator) == expected


@slow
def test_a_row_that_kills_a_shared_process_is_the_one_blamed():
    ds.config.set_memory_budget(256 * MIB)
    branches = [numbers(9).map(lambda x, n=n: segfault() if (n, x) == (5, 3) else x) for n in range(10)]
    with pytest.raises(ds.PipelineError, match=r"MapOp.* on row 3.*kills every worker"):
        first_column(branches[0].concat(branches[1:]))


@pytest.mark.parametrize("count", [3, pytest.param(16, marks=slow)])
def test_idle_pipelines_give_way_and_go_on_where_they_were(count, snapshot_bytes, caplog):
    budget = (200 if count == 16 else 128) * MIB + (count + 2) * snapshot_bytes  # one is the template's
    ds.config.set_memory_budget(budget)
    dataset = numbers(400).map(lambda x: np.full(MIB // 8, x)).batch(2)
    with contextlib.ExitStack() as stack:
        iterators = []
        for _ in range(count):
            iterators.append(stack.enter_context(opened(dataset)))
            assert [next(iterators[-1])[0][0, -1] for _ in range(3)] == [0, 2, 4]
        running = stack.enter_context(opened(dataset.repeat()))
        wait_until(lambda: next(running) and held_bytes() <= 1.2 * budget)
        assert not any(op.pids for op in iterators[0].stats().ops)
        for iterator in iterators[0], iterators[-1]:
            assert [batch[0, -1] for (batch,) in iterator] == list(range(6, 400, 2))
    assert warnings(caplog, "died") == warnings(caplog, "Prefetching is off") == []


@slow
def test_an_idle_generator_is_never_run_again_to_make_room(tmp_path):
    def once():
        (tmp_path / "started").mkdir()
        yield from ((np.full(MIB // 8, x),) for x in range(100))

    ds.config.set_memory_budget(64 * MIB)
    with opened(ds.GeneratorDataset(once, ["x"])) as idle:
        next(idle)
        assert len(first_column(numbers(30).map(caching(0), num_parallel_workers=1))) == 30
        assert [row[-1] for (row,) in idle] == list(range(1, 100))


@pytest.mark.parametrize("mode", ["RETURN", pytest.param("SKIP", marks=slow)])
def test_one_row_of_a_flat_map_may_give_more_than_the_budget(mode):
    ds.config.set_memory_budget(256 * MIB)
    ds.config.set_error_samples_mode(ds.config.ErrorSamplesMode[mode])
    dataset = numbers(2).flat_map(lambda x: (np.full(125_000, 300 * x + k) for k in range(300)))
    with sampled() as samples, opened(dataset) as iterator:
        assert [row[-1] for (row,) in iterator] == list(range(600))
        samples.append(held_bytes())
    assert max(samples) <= 1.2 * 256 * MIB


UNDER_A_LIMIT = """
    import psutil
    def limit(more_mib):
        nbytes = psutil.Process().memory_info().vms + (more_mib << 20)
        resource.setrlimit(resource.RLIMIT_AS, (nbytes, resource.RLIM_INFINITY))
    def mapped(pid):
        return sum(each.size for each in psutil.Process(pid).memory_maps() if "mdpipe-rings" in each.path)
"""


@slow
def test_retired_slots_are_unmapped_in_every_process(tmp_path):
    source = """
    ds.config.set_memory_budget(256 << 20)
    growing = numbers(140).map(lambda x: np.zeros((1 + int(x)) << 17, np.uint8)).map(lambda x: x + 1)
    with start(growing, num_epochs=1) as iterator:
        next(iterator)
        limit(500)
        rows, most = 1, 0
        for _ in iterator:
            rows += 1
            if rows % 20 == 0:
                pids = [os.getpid(), *(pid for op in iterator.stats().ops for pid in op.pids)]
                most = max(most, *map(mapped, filter(psutil.pid_exists, pids)))
    report(rows, most)
    """
    rows, most, _ = reported(tmp_path, UNDER_A_LIMIT + source)
    assert rows == 140
    assert 18 * MIB < most <= 1.2 * 256 * MIB


def test_running_out_of_address_space_is_a_named_error(tmp_path):
    source = """
    with start(numbers(3).map(lambda x: np.zeros(64 << 20 if x else 1, np.uint8))) as iterator:
        next(iterator)
        limit(32)
        try:
            next(iterator)
        except ds.PipelineError as error:
            report(str(error))
    """
    message, _ = reported(tmp_path, UNDER_A_LIMIT + source)
    assert "cannot map" in message and "ulimit -v" in message
