"""Work that gives the trainer no row must not make any process grow, or pass in silence."""

import itertools
import logging
import pickle

import numpy as np
import psutil
import pytest
from support import debug_mode, numbers

import mdpipe as ds


class Enough(BaseException):
    pass


def endless():
    yield from itertools.count()


class EndlessSampler:
    def __iter__(self):
        return itertools.cycle(range(50))


ENDLESS = {
    "generator": lambda: ds.GeneratorDataset(endless, "x"),
    "repeat": lambda: numbers(50).repeat(),
    "shuffle": lambda: ds.GeneratorDataset(endless, "x").shuffle(4),
    "sampler": lambda: ds.NumpySlicesDataset(np.arange(50), "x", sampler=EndlessSampler()),
}


def bookkeeping_bytes(iterator):
    run = iterator._run
    drawn = [(each._kept, each._earlier) for each in run._samplers._passes.values()]
    return len(pickle.dumps((run._at.journal, drawn)))


@pytest.mark.parametrize("source", ENDLESS)
def test_a_filter_that_stops_keeping_rows_leaves_the_trainer_level_and_resumable(source):
    calls, sizes = itertools.count(), []

    def keep(x):
        call = next(calls)
        if call % 100 == 0:
            sizes.append(bookkeeping_bytes(iterator))
        if call == 9000:
            raise KeyboardInterrupt
        return call < 3 or call > 9000

    with debug_mode(), ENDLESS[source]().filter(keep).batch(2).create_tuple_iterator() as iterator:
        next(iterator)
        with pytest.raises(KeyboardInterrupt):
            next(iterator)  # one row waits for its batch all the while
    assert max(sizes[45:]) < 1.5 * max(sizes[:45])


@pytest.mark.parametrize("source", ENDLESS)
def test_a_state_saved_inside_a_long_gap_goes_on(source):
    ds.config.set_seed(3)
    rows = ds.zip((ENDLESS[source](), ds.GeneratorDataset(endless, "n")))
    states = []

    def keep(n):
        if n == 390 and not states:
            states.append(iterator.state_dict())
        return n % 400 < 3

    dataset = rows.filter(keep, "n").batch(2)
    with debug_mode(), dataset.create_tuple_iterator(output_numpy=True) as iterator:
        whole = [np.array(next(iterator)).tolist() for _ in range(5)]
    assert states[0]["step"] == 1
    with debug_mode(), dataset.create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(states[0])
        assert [np.array(next(iterator)).tolist() for _ in range(4)] == whole[1:]


def test_a_filter_that_keeps_nothing_is_named_in_a_stall_warning():
    def stop(record):
        raise Enough(record.getMessage())

    ds.config.set_multiprocessing_timeout_interval(1)
    dataset = numbers(1000).repeat().filter(lambda x: False).batch(2)
    logging.getLogger("mdpipe").addFilter(
        only := lambda record: "no row" in record.getMessage() and stop(record)
    )
    try:
        with (
            dataset.create_tuple_iterator() as iterator,
            pytest.raises(Enough, match=r"^FilterOp\(ID:3\) has"),
        ):
            next(iterator)
    finally:
        logging.getLogger("mdpipe").removeFilter(only)


def test_the_exceptions_of_skipped_rows_are_not_kept():
    def fails(x):
        if x % 12 == 11:
            raise type("Heavy", (Exception,), {"__str__": lambda _: "heavy"})(np.random.bytes(500_000))
        return x

    ds.config.set_error_samples_mode(ds.ErrorSamplesMode.SKIP)
    with numbers(3000).map(fails).create_tuple_iterator() as iterator:
        supervisor = psutil.Process(iterator.stats().supervisor_pid)
        assert len([next(iterator) for _ in range(550)]) == 550
        early = supervisor.memory_info().rss
        assert len([next(iterator) for _ in range(2190)]) == 2190
        assert supervisor.memory_info().rss - early < 40 << 20  # those 200 exceptions held 100 MB


def test_an_endless_sampler_with_no_order_is_forgotten_as_it_is_read():
    with ENDLESS["sampler"]().batch(512).create_tuple_iterator(ordered=False) as iterator:
        for _ in range(400):
            next(iterator)
        assert bookkeeping_bytes(iterator) < 20_000  # its 200,000 indices would take 400,000
