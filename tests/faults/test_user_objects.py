"""Objects that hold files, locks or connections, or that start processes. Wrong rows are never an outcome."""

import contextlib
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import threading

import numpy as np
import pytest
from fault_support import assert_gone, first_time, full_crew, kill, take, template_of, values, warnings
from support import first_column, numbers, rows_of

import mdpipe as ds

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


def test_workers_do_not_share_an_open_files_position_and_a_log_is_not_emptied(tmp_path, caplog):
    np.arange(3000).tofile(tmp_path / "data")
    with open(tmp_path / "data", "rb", buffering=0) as data, open(tmp_path / "log", "w", buffering=1) as log:
        print("kept", file=log)

        def read(x):
            data.seek(8 * int(x))
            os.sched_yield()
            if x == 7:
                print("from a worker", file=log)
            return int.from_bytes(data.read(8), "little")

        assert first_column(numbers(3000).map(read, num_parallel_workers=4)) == list(range(3000))
        assert data.tell() == 0
    assert (tmp_path / "log").read_text() == "kept\nfrom a worker\n"
    (warning,) = warnings(caplog)
    assert "forked from the training process" in warning


def test_a_forked_template_can_be_replaced_too():
    lock = threading.Lock()
    with numbers(300).map(lambda x: lock and x).create_tuple_iterator(output_numpy=True) as iterator:
        got = take(iterator, 3)
        kill(template_of(iterator))
        assert got + values(iterator) + values(iterator) + values(iterator) == [*range(300)] * 3


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
@pytest.mark.parametrize("kind", ["socket", "pipe", "process"])
def test_a_connection_that_workers_would_share_is_refused(kind, start_method):
    ds.config.set_multiprocessing_start_method(start_method)
    with contextlib.ExitStack() as stack:
        if kind == "process":
            connection = stack.enter_context(subprocess.Popen(["cat"], stdin=-1, stdout=-1))
        else:
            ends = socket.socketpair() if kind == "socket" else multiprocessing.Pipe()
            connection, _ = map(stack.enter_context, ends)
        with pytest.raises(ds.PipelineError, match=r"MapOp.*open connection.*worker_init"):
            rows_of(numbers(4).map(lambda x: connection and x))


class Table:
    def __init__(self, path):
        self.path = path

    def open(self, worker):
        self.connection = sqlite3.connect(self.path)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return self.connection.execute("select square from squares where x = ?", [index]).fetchone()


def test_a_database_opened_in_worker_init_is_opened_again_in_a_replacement(tmp_path):
    table = Table(tmp_path / "db")
    with contextlib.closing(sqlite3.connect(table.path)) as connection, connection:
        connection.execute("create table squares (x, square)")
        connection.executemany("insert into squares values (?, ?)", [(x, x * x) for x in range(50)])
    dataset = ds.GeneratorDataset(table, "x", shuffle=False, num_parallel_workers=1, worker_init=table.open)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        kill(full_crew(iterator)[0].pids[0])
        assert values(iterator) == [x * x for x in range(50)]


def test_a_worker_may_start_processes_and_they_neither_hide_its_death_nor_outlive_the_pipeline(tmp_path):
    def work(x):
        if x == 3:
            pool = multiprocessing.get_context("fork").Pool(1)
            (tmp_path / f"{pool.apply(os.getpid)}.pid").touch()
            if first_time(tmp_path / "died"):
                os._exit(1)
        return first_column(numbers(6))[-1] if x == 5 else x  # a whole pipeline inside a row

    assert first_column(numbers(8).map(work)) == list(range(8))
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(pids) == 2
    assert_gone(pids)


class StartsAHelper:
    def __reduce__(self):
        return start_helper, ()


def start_helper():
    multiprocessing.get_context("fork").Process(target=threading.Event().wait).start()
    return abs


def test_a_process_started_while_loading_does_not_hide_the_templates_death():
    helper = StartsAHelper()
    with numbers(300).map(lambda x: helper(x)).create_tuple_iterator(output_numpy=True) as iterator:
        kill(template_of(iterator))
        assert values(iterator) == list(range(300))
