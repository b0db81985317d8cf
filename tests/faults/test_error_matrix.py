"""An exception, an exit or a segfault, while user code runs, is pickled or is unpickled."""

import os
import sys

import pytest
from fault_support import segfault, warnings
from support import first_column, numbers

import mdpipe as ds

slow = pytest.mark.slow


def throw(error):
    raise error


FAULTS = {
    "exception": (lambda: throw(ValueError("no good")), "ValueError: no good"),
    "stop": (lambda: throw(StopIteration("no good")), "StopIteration: no good"),
    "sys.exit": (lambda: sys.exit(3), "SystemExit: 3"),
    "interrupt": (lambda: throw(KeyboardInterrupt()), "KeyboardInterrupt"),
    "os._exit": (lambda: os._exit(3), "exited with status 3"),
    "segfault": (segfault, "SIGSEGV"),
}


def strike(fault):
    FAULTS[fault][0]()


def quick_only(*quick):
    return [fault if fault in quick else pytest.param(fault, marks=slow) for fault in FAULTS]


class Trap:
    """Goes off when it is pickled, or when it is unpickled."""

    def __init__(self, fault, when):
        self.fault, self.when = fault, when

    def __reduce__(self):
        if self.when == "pickling":
            strike(self.fault)
        return strike, (self.fault,)

    def __call__(self, x):
        return x


def until_error(dataset):
    """The rows that came, and the error that ended them."""
    got = []
    with pytest.raises(ds.PipelineError) as caught:
        for (x,) in dataset.create_tuple_iterator(output_numpy=True):
            got.append(x.tolist() if hasattr(x, "tolist") else x["x"])
    return got, caught.value


@pytest.mark.parametrize("fault", quick_only("exception", "sys.exit", "segfault"))
@pytest.mark.parametrize("when", ["running", "pickling", "unpickling"])
def test_a_fault_on_a_row_names_it_after_the_rows_before_it(when, fault):
    def wrap(x):
        if x == 50 and when == "running":
            strike(fault)
        return {"x": int(x), "trap": Trap(fault, when) if x == 50 else None}

    ds.config.set_num_parallel_workers(1)
    got, error = until_error(numbers(99).map(wrap).map(lambda row: row["x"]))
    assert got == list(range(50))
    assert (error.op, error.row) == ("MapOp(ID:2)" if when == "unpickling" else "MapOp(ID:3)", 50)
    assert FAULTS[fault][1] in str(error)
    assert "in strike" in error.traceback or fault == "os._exit"


@pytest.mark.parametrize(
    "fault", ["stop", pytest.param("exception", marks=slow), pytest.param("sys.exit", marks=slow)]
)
def test_a_row_that_the_trainer_cannot_unpickle_does_not_pass_for_the_end(fault):
    got, error = until_error(numbers(9).map(lambda x: Trap(fault, "unpickling") if x == 5 else {"x": x}))
    assert got == list(range(5))
    assert "Item 5" in str(error) and FAULTS[fault][1] in str(error)


class Awkward(Exception):
    def __init__(self, fault, when):
        super().__init__("hard to carry")
        self.trap = Trap(fault, when)

    def __reduce__(self):
        return self.trap.__reduce__()


@pytest.mark.parametrize("when", [pytest.param("pickling", marks=slow), "unpickling"])
@pytest.mark.parametrize(
    "fault", [each for each in quick_only("exception", "segfault") if "interrupt" not in str(each)]
)
def test_an_exception_that_cannot_travel_still_shows_its_type_message_and_traceback(when, fault):
    got, error = until_error(numbers(9).map(lambda x: throw(Awkward(fault, when)) if x == 5 else x))
    assert (got, error.row, error.__cause__) == (list(range(5)), 5, None)
    assert "Awkward: hard to carry" in str(error) and "in throw" in error.traceback


def test_an_exception_that_can_travel_is_the_cause():
    _, error = until_error(numbers(9).map(lambda x: throw(FileNotFoundError(2, "gone", "a.jpg"))))
    assert (type(error.__cause__), error.__cause__.filename) == (FileNotFoundError, "a.jpg")


@pytest.mark.parametrize(
    ("when", "fault"),
    [
        ("pickling", "exception"),
        ("unpickling", "exception"),
        ("unpickling", "segfault"),
        pytest.param("unpickling", "sys.exit", marks=slow),
        pytest.param("unpickling", "os._exit", marks=slow),
    ],
)
def test_an_op_that_cannot_be_shipped_is_forked_with_one_warning(when, fault, caplog):
    assert first_column(numbers(9).map(Trap(fault, when))) == list(range(9))
    (warning,) = warnings(caplog)
    assert "forked from the training process" in warning
    assert ("Trap" if when == "pickling" else FAULTS[fault][1]) in warning


def test_a_sampler_that_raises_stop_iteration_does_not_pass_for_the_end(backend):
    class Sampler(ds.Sampler):
        def __iter__(self):
            raise StopIteration

    with pytest.raises(RuntimeError, match="StopIteration"):
        first_column(ds.NumpySlicesDataset([1, 2, 3], "x", sampler=Sampler()))


def test_an_error_in_worker_init_reaches_the_caller():
    got, error = until_error(numbers(9).map(abs, worker_init=lambda _: strike("sys.exit")))
    assert (got, error.op) == ([], "MapOp(ID:2)")
    assert "SystemExit: 3" in str(error) and "in strike" in error.traceback
