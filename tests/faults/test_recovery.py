"""Processes die, and the stream stays what it would have been."""

import json
import os
import signal
import time

import numpy as np
import pytest
from fault_support import (
    assert_gone,
    descendants,
    first_time,
    full_crew,
    kill,
    segfault,
    take,
    template_of,
    values,
    warnings,
)
from support import debug_mode, first_column, numbers, rows_of, wait_until

import mdpipe as ds


@pytest.mark.parametrize("portable", ["0", pytest.param("1", marks=pytest.mark.slow)])
def test_a_worker_killed_while_it_writes_changes_nothing(tmp_path, caplog, monkeypatch, portable):
    """datasets#5976. The rows before the deadly one in its chunk are already in the slot."""
    monkeypatch.setenv("MDPIPE_PORTABLE", portable)
    ds.config.set_seed(1)
    trainer = os.getpid()

    def image(x):
        if x in (45, 150) and os.getpid() != trainer and first_time(tmp_path / str(x)):
            segfault() if x == 45 else os.kill(os.getpid(), signal.SIGKILL)
        return np.random.randint(256, size=1 << 16, dtype=np.uint8)

    dataset = numbers(200).map(image).batch(8)
    with debug_mode():
        expected = rows_of(dataset)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        assert np.array_equal(list(iterator), expected)
        assert [op.restarts for op in iterator.stats().ops] == [0, 2, 0]
    crashed, killed = sorted(warnings(caplog), key=lambda text: "SIGKILL" in text)  # either may die first
    assert "MapOp(ID:3)" in crashed and "SIGSEGV on row 45" in crashed
    assert "SIGKILL" in killed and "OOM killer" in killed


def test_every_kind_of_process_can_die_in_turn(caplog):
    ds.config.set_seed(2)
    ds.config.set_num_parallel_workers(1)

    def generate():
        for number in range(400):
            yield np.full(number % 7 + 1, number) + np.random.randint(9)

    dataset = ds.GeneratorDataset(generate, "x").shuffle(20).filter(lambda x: x[0] % 5).pack("x", 16).batch(2)
    with debug_mode():
        expected = first_column(dataset, epochs=2)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        got = take(iterator, 3)
        for stage in range(5):
            kill(full_crew(iterator)[stage].pids[0])
            got += take(iterator, 5)
            wait_until(lambda stage=stage: iterator.stats().ops[stage].restarts)
        iterator.resize("FilterOp(ID:4)", 2)
        old = [template_of(iterator), *descendants(template_of(iterator))]
        kill(old[0])
        assert got + values(iterator) + values(iterator) == expected
        assert [op.num_parallel_workers for op in iterator.stats().ops] == [1, 1, 2, 1, 1]
        assert_gone(old)
    assert len(warnings(caplog, "A worker of")) == 5
    assert len(warnings(caplog)) == 6


class Running:
    """A sum of all rows so far."""

    def __init__(self, deadly=None):
        self.total, self.deadly = 0, deadly

    def __call__(self, x):
        if x == self.deadly:
            segfault()
        self.total += int(x)
        return self.total


def test_a_stateful_map_is_brought_back_to_its_state():
    with numbers(300).map(Running(), stateful=True).create_tuple_iterator(output_numpy=True) as iterator:
        got = values(iterator) + take(iterator, 5)
        kill(full_crew(iterator)[1].pids[0])
        assert got + values(iterator) + values(iterator) == np.cumsum([*range(300)] * 3).tolist()


def deadly_17(x):
    if x == 17:
        segfault()
    return x


class DeadlyItems:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return deadly_17(index)


DEADLY = {
    "MapOp": lambda: numbers(40).map(deadly_17),
    "MapOp, stateful": lambda: numbers(40).map(deadly_17, stateful=True),
    "GeneratorOp": lambda: ds.GeneratorDataset(lambda: map(deadly_17, range(40)), "x"),
    "GeneratorOp, indexed": lambda: ds.GeneratorDataset(DeadlyItems(), "x", shuffle=False),
    "FilterOp": lambda: numbers(40).filter(lambda x: deadly_17(x) >= 0),
    "FlatMapOp": lambda: numbers(40).flat_map(lambda x: [deadly_17(x)]),
    "MapOp, batched": lambda: numbers(40).map(lambda xs: [*map(deadly_17, xs)], batched=True, group_size=5),
}
QUICK = ("MapOp", "MapOp, stateful", "GeneratorOp")


@pytest.mark.parametrize(
    "op", [op if op in QUICK else pytest.param(op, marks=pytest.mark.slow) for op in DEADLY]
)
def test_a_row_that_kills_every_worker_is_named_after_the_rows_before_it(op, caplog):
    """datasets#5976"""
    got = []
    with pytest.raises(ds.PipelineError, match=r"kills every worker.*SIGSEGV") as caught:
        for (batch,) in DEADLY[op]().batch(4).create_tuple_iterator(num_epochs=1, output_numpy=True):
            got += batch.tolist()
    assert got == list(range(16))
    assert caught.value.row == 17
    assert caught.value.op.startswith(op.partition(",")[0])
    assert "in deadly_17" in caught.value.traceback
    assert 3 <= len(warnings(caplog)) <= 9


@pytest.mark.parametrize("stateful", [False, True])
def test_a_deadly_row_can_be_skipped(stateful):
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    dataset = numbers(40).map(Running(17) if stateful else deadly_17, stateful=stateful)
    kept = [x for x in range(40) if x != 17]
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        assert values(iterator) == (np.cumsum(kept).tolist() if stateful else kept)
        (bad,) = iterator.stats().bad_rows
    assert bad.index == 17 and bad.cause.endswith("SIGSEGV")


def test_workers_that_die_as_they_start_end_in_an_error():
    with pytest.raises(ds.PipelineError, match=r"MapOp.*die as they start.*status 7"):
        rows_of(numbers(4).map(abs, worker_init=lambda _: os._exit(7)))


def test_a_generator_that_does_not_repeat_itself_is_an_error_and_not_other_rows():
    dataset = ds.GeneratorDataset(lambda: iter(time.monotonic_ns, 0), "x")
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        take(iterator, 5)
        kill(full_crew(iterator)[0].pids[0])
        with pytest.raises(ds.PipelineError, match="other rows when it was run again"):
            take(iterator, 100_000)


def test_the_supervisor_dies_and_the_position_can_still_be_saved():
    """pytorch#5736"""
    ds.config.set_seed(3)
    dataset = numbers(200, shuffle=True).shuffle(10).batch(2).map(lambda x: time.sleep(0.001) or x)
    with debug_mode():
        expected = first_column(dataset)
    iterator = dataset.create_tuple_iterator(output_numpy=True)
    got = take(iterator, 3)
    others = [template_of(iterator), *descendants(template_of(iterator))]
    kill(iterator.stats().supervisor_pid)
    assert_gone(others)
    with pytest.raises(ds.PipelineError, match=r"supervisor.*has died") as caught:
        for (batch,) in iterator:
            got.append(batch.tolist())
    assert caught.value.__cause__ is None
    with dataset.create_tuple_iterator(output_numpy=True) as again:
        again.load_state_dict(json.loads(json.dumps(iterator.state_dict())))
        assert got + values(again) == expected
