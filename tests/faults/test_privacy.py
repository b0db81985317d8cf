"""A pipeline has no name or address through which anyone else could reach it."""

import os
import socket

import psutil
import pytest
from fault_support import descendants, full_crew, open_files, rings_path, sleep_through
from support import numbers, wait_until

NOBODY = 65534


@pytest.fixture(params="01", ids=["memfd", "portable"])
def iterator(request, monkeypatch):
    monkeypatch.setenv("MDPIPE_PORTABLE", request.param)
    with numbers(9).map(abs).create_tuple_iterator() as iterator:
        full_crew(iterator)
        yield iterator


def test_no_file_has_a_name_and_no_socket_an_address(iterator):
    processes = [psutil.Process(pid) for pid in descendants(os.getpid())]
    wait_until(lambda: sleep_through(processes, 0.02))  # one that is starting may have a module's file open
    sockets = [each for process in processes for each in process.net_connections("all")]
    assert len(sockets) >= len(processes) == 6
    assert {(each.family, each.laddr, each.raddr) for each in sockets} == {(socket.AF_UNIX, "", "")}
    files = [status for process in processes for status in open_files(process.pid).values()]
    assert {(each.st_nlink, each.st_mode & 0o077) for each in files} == {(0, 0)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_another_user_cannot_open_the_rings(iterator):
    path = rings_path(iterator)
    os.close(os.open(path, os.O_RDONLY))
    if not (pid := os.fork()):
        status = 1
        try:
            os.setuid(NOBODY)
            status = 2
            os.open(path, os.O_RDONLY)
        except PermissionError:
            status = 0 if status == 2 else 1
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status == 1:
        pytest.skip("there is no other user to become")
    assert status == 0
