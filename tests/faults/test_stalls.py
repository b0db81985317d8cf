"""A row that is stuck is reported, and with a timeout it is a bad row."""

import logging
import os
import re
import signal
import threading
import time

import psutil
import pytest
from fault_support import descendants, full_crew, sleep_through, take, values, warnings
from support import numbers, wait_until

import mdpipe as ds


def sleeps_on_17(x):
    while x == 17:
        time.sleep(1000)
    return x


class Enough(BaseException):
    pass


@pytest.fixture
def stop_at():
    """Makes the first warning that holds a text end the trainer's wait, as Ctrl-C would."""
    logger, wanted = logging.getLogger("mdpipe"), []

    def check(record):
        if wanted[0] in record.getMessage():
            raise Enough(record.getMessage())

    ds.config.set_multiprocessing_timeout_interval(1)
    logger.addFilter(check)
    yield wanted.append
    logger.removeFilter(check)


def test_a_stuck_row_gives_a_warning_with_its_op_row_pid_and_stack(stop_at):
    """pytorch#43502"""
    stop_at("on row 17")
    with numbers(40).map(sleeps_on_17, num_parallel_workers=1).create_tuple_iterator() as iterator:
        (pid,) = full_crew(iterator)[1].pids
        with pytest.raises(Enough) as caught:
            list(iterator)
    assert re.match(rf"MapOp\(ID:2\) has been on row 17 for \d+ s, in pid {pid}:", str(caught.value))
    assert re.search(r"test_stalls.py\", line \d+ in sleeps_on_17", str(caught.value))


class SlowToLoad:
    def __reduce__(self):
        return sleeps_on_17, (17,)

    def __call__(self, x):
        return x


def test_an_op_that_never_loads_gives_a_warning_with_its_stack(stop_at):
    stop_at("in sleeps_on_17")
    with pytest.raises(Enough, match="loads the ops has started no worker"):
        list(numbers(4).map(SlowToLoad()).create_tuple_iterator())


@pytest.mark.parametrize(
    ("mode", "stateful"),
    [
        ("RETURN", False),
        ("REPLACE", False),
        ("SKIP", True),
        pytest.param("SKIP", False, marks=pytest.mark.slow),
    ],
)
def test_with_a_timeout_the_error_mode_applies(mode, stateful):
    """pytorch#43502"""
    ds.config.set_row_timeout(1)
    ds.config.set_error_samples_mode(ds.ErrorSamplesMode[mode])
    dataset = numbers(25).map(sleeps_on_17, stateful=stateful).batch(4)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        assert take(iterator, 4) == [[*range(start, start + 4)] for start in (0, 4, 8, 12)]
        if mode == "RETURN":
            with pytest.raises(ds.PipelineError, match=r"on row 17.*TimeoutError.*1 s"):
                next(iterator)
            return
        assert values(iterator)[0] == ([16, 18, 19, 20] if mode == "SKIP" else [16, 18, 18, 19])
        assert [(bad.index, bad.cause[:12]) for bad in iterator.stats().bad_rows] == [(17, "TimeoutError")]


def test_a_stopped_worker_is_replaced_once_it_times_out():
    ds.config.set_row_timeout(1)
    ds.config.set_prefetch_size(128)
    dataset = numbers(100).map(abs, num_parallel_workers=1)
    with dataset.create_tuple_iterator(num_epochs=1, output_numpy=True) as iterator:
        next(iterator)
        wait_until(lambda: iterator.stats().ops[1].rows == 100)  # it has started, and is on no row
        os.kill(iterator.stats().ops[1].pids[0], signal.SIGSTOP)
        iterator.set_epoch(0)
        assert values(iterator) == list(range(100))


def test_a_worker_stuck_in_an_abandoned_epoch_is_replaced(tmp_path):
    def stuck_at_first(x):
        if x == 0 and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            time.sleep(1000)
        return x

    first = numbers(1) + numbers(5).map(stuck_at_first, num_parallel_workers=1)
    with first.create_tuple_iterator(output_numpy=True) as iterator:
        next(iterator)
        wait_until((tmp_path / "stuck").exists)
        iterator.set_epoch(1)
        assert values(iterator) == [0, *range(5)]


def test_a_paused_trainer_wakes_no_process_and_no_watchdog(caplog):
    """ray#40753. Counted in context switches, which do not depend on the machine's speed."""
    ds.config.set_enable_autotune(True)
    ds.config.set_row_timeout(1)
    with numbers(100).repeat().map(abs).batch(4).create_tuple_iterator(output_numpy=True) as iterator:
        next(iterator)
        processes = [psutil.Process(pid) for pid in descendants(os.getpid())]
        wait_until(lambda: sleep_through(processes, 0.1) and sleep_through(processes, 1.3))
        assert take(iterator, 1) == [[4, 5, 6, 7]]
    assert warnings(caplog, "A worker") == []


def test_closing_from_another_thread_ends_the_wait(tmp_path):
    errors = []

    def stuck(x):
        (tmp_path / "stuck").touch()
        time.sleep(1000)

    def read():
        with pytest.raises(RuntimeError) as caught:
            next(iterator)
        errors.append(str(caught.value))

    with numbers(3).create_tuple_iterator(output_numpy=True) as other:  # it keeps the supervisor alive
        iterator = numbers(3).map(stuck).create_tuple_iterator()
        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        wait_until((tmp_path / "stuck").exists)
        iterator.close()
        thread.join(60)
        assert errors == ["this iterator is closed"]
        assert values(other) == [0, 1, 2]
