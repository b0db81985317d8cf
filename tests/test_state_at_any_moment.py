"""state_dict() is right wherever it interrupts next(), and changes nothing."""

import os
import signal
import sys
import threading

import numpy as np
import psutil
import pytest
from support import debug_mode, numbers, start_script, wait_until

import mdpipe as ds
from mdpipe.dataset._handoff import Batches


def pipeline():
    return numbers(150, shuffle=True).filter(lambda x: x % 3).shuffle(9).batch(4)


def plain(dataset):
    return dataset.create_tuple_iterator(output_numpy=True)


def handed(dataset):
    return Batches(dataset, lambda item: lambda: item, 2, False)


@pytest.mark.parametrize("start", [plain, handed])
def test_a_state_taken_between_any_two_lines_goes_on_from_its_step(start):
    """A signal handler runs between two bytecodes of the main thread, as this trace function does."""
    ds.config.set_seed(5)
    states, lines = {}, iter(range(10**9))

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(("run.py", "journal.py", "_handoff.py")):
            return None
        if next(lines) % 7 == 0:
            state = iterator.state_dict()
            states[repr(state)] = state
        return trace

    with debug_mode():
        with start(pipeline()) as iterator:
            whole = [[x.tolist() for (x,) in iterator] for _ in range(3)]
        with start(pipeline()) as iterator:
            sys.settrace(trace)
            try:
                assert [[x.tolist() for (x,) in iterator] for _ in range(2)] == whole[:2]
            finally:
                sys.settrace(None)
        assert len(states) > 50
        for state in list(states.values())[::3]:
            at = state.get("iterator", state)
            with start(pipeline()) as iterator:
                iterator.load_state_dict(state)
                assert [x.tolist() for (x,) in iterator] == whole[at["epoch"]][at["step"] :]


def test_another_thread_and_a_signal_handler_get_the_state_while_next_waits(tmp_path):
    def gated(x):
        while x == 5 and not (tmp_path / "open").exists():
            (tmp_path / "waiting").touch()
            threading.Event().wait(0.01)
        return x

    def save_twice():
        wait_until((tmp_path / "waiting").exists)
        steps.append(iterator.state_dict()["step"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def handler(*_):
        steps.append(iterator.state_dict()["step"])
        (tmp_path / "open").touch()

    ds.config._set(chunk_units=1)
    steps, before = [], signal.signal(signal.SIGUSR1, handler)
    try:
        with plain(numbers(8).map(gated)) as iterator:
            first = [next(iterator) for _ in range(5)]
            (saver := threading.Thread(target=save_twice)).start()
            assert np.ravel([*first, *iterator]).tolist() == list(range(8))
            saver.join()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert steps == [5, 5]


def test_an_interrupted_iterator_with_no_order_says_that_it_cannot_go_on():
    def interrupted(x):
        if x == 3:
            raise KeyboardInterrupt
        return x

    with debug_mode(), numbers(6).map(interrupted).create_tuple_iterator(ordered=False) as iterator:
        with pytest.raises(KeyboardInterrupt):
            list(iterator)
        with pytest.raises(RuntimeError, match="no position to go on from"):
            next(iterator)
        iterator.set_epoch(1)
        assert next(iterator) == [0]


def test_a_suspended_job_loses_no_row_to_the_row_timeout(tmp_path):
    script = """
        import os, pathlib, time
        import numpy as np
        import mdpipe as ds

        def gated(x):
            for _ in range(40 * (x == 2)):  # long enough for the watchdog to have seen it on this row
                time.sleep(0.01)
            pathlib.Path("waiting").touch() if x == 2 else None
            while x == 2 and not os.path.exists("open"):
                time.sleep(0.01)
            time.sleep(0.3 * (x == 2))
            return x

        ds.config.set_row_timeout(2)
        print([int(x) for (x,) in ds.NumpySlicesDataset(np.arange(4), "x", shuffle=False).map(gated)])
    """
    with start_script(tmp_path, script) as trainer:
        try:
            wait_until((tmp_path / "waiting").exists)
            job = [trainer.pid, *(each.pid for each in psutil.Process(trainer.pid).children(recursive=True))]
            for pid in job:
                os.kill(pid, signal.SIGSTOP)
            threading.Event().wait(2.5)  # the suspension itself
            (tmp_path / "open").touch()
            for pid in job:
                os.kill(pid, signal.SIGCONT)
            assert trainer.communicate(timeout=60) == ("[0, 1, 2, 3]\n", "")
        finally:
            trainer.kill()
