"""Pythons and systems that lack what Linux's usual Python has, imitated in every process of a pipeline."""

import os
import select
import socket
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import run_script

from mdpipe._runtime import channel

Text = namedtuple("Text", "text")

MACOS = """
import errno, os, socket

send, sendmsg = socket.socket.send, socket.socket.sendmsg
refused = []

def without_flag(self, data, flags=0):
    return send(self, data, flags & ~socket.MSG_DONTWAIT)

def every_other_time(self, buffers, rights=(), flags=0):
    refused.append(len(refused) % 2 == 0)
    if refused[-1]:
        raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE))
    return sendmsg(self, buffers, rights, flags & ~socket.MSG_DONTWAIT)

socket.socket.send, socket.socket.sendmsg = without_flag, every_other_time
"""


@pytest.fixture
def ends(monkeypatch):
    """Two channels that behave as on macOS."""
    monkeypatch.setenv("MDPIPE_PORTABLE", "1")
    for name in ("send", "sendmsg"):
        monkeypatch.setattr(socket.socket, name, getattr(socket.socket, name))  # so that it is put back
    exec(MACOS, {})
    pair = [channel.Channel(end, [Text], carries_fds=True) for end in channel.pair()]
    yield pair
    for end in pair:
        end.close()


def has_peer(end):
    try:
        return end.recv(1, socket.MSG_DONTWAIT) != b""
    except BlockingIOError:
        return True


@pytest.mark.timeout(20)
def test_a_post_does_not_wait_for_a_peer_that_is_not_reading(ends):
    sender, receiver = ends
    assert not sender.post(Text("x" * 4_000_000))
    while not receiver.poll():
        sender.flush()
    assert receiver.receive() == Text("x" * 4_000_000)


def test_a_posted_descriptor_stays_open_until_it_is_acknowledged(ends):
    sender, receiver = ends
    ours, theirs = channel.pair()
    with ours:
        with theirs:
            assert sender.post(Text("a socket"), [theirs.fileno()]) or sender.flush()
        assert receiver.receive() == Text("a socket")
        os.close(receiver.fds.popleft())
        assert has_peer(ours)  # the sender has not yet read the acknowledgement
        assert not sender.poll() and not has_peer(ours)


@pytest.mark.parametrize("answers", [True, False], ids=["received", "peer gone"])
def test_a_send_returns_only_when_its_descriptor_is_no_longer_in_flight(ends, answers):
    sender, receiver = ends
    with ThreadPoolExecutor(1) as thread, open(os.devnull) as file:
        sent = thread.submit(sender.send, Text("a file"), [file.fileno()])
        select.select([receiver.socket], [], [])
        assert not wait([sent], timeout=0.1).done
        if answers:
            assert (receiver.receive(), len(receiver.fds)) == (Text("a file"), 1)
        else:
            receiver.close()
        sent.result()


def test_a_pipeline_runs_and_recovers_with_the_sockets_of_macos(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(MACOS)
    script = """
        import os, signal, socket, mdpipe as ds

        assert socket.socket.send.__name__ == "without_flag"
        dataset = ds.NumpySlicesDataset(list(range(500)), "x", shuffle=False).map(lambda x: 2 * x)
        with dataset.create_tuple_iterator(output_numpy=True) as rows:
            assert next(rows) == [0]
            os.kill(next(pid for op in rows.stats().ops for pid in op.pids), signal.SIGKILL)
            print(*[sum(x for (x,) in rows) for _ in range(2)])
    """
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    status, out, err = run_script(
        tmp_path, script, env=os.environ | {"PYTHONPATH": path, "MDPIPE_PORTABLE": "1"}
    )
    assert (status, out) == (0, "249500 249500\n"), err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfds")
def test_a_python_without_os_memfd_create_keeps_its_rings_in_memory(tmp_path, monkeypatch):
    monkeypatch.delenv("MDPIPE_PORTABLE", raising=False)
    script = """
        import glob, os

        vars(os).pop("memfd_create", None)
        import mdpipe as ds

        with ds.NumpySlicesDataset([7]).create_tuple_iterator(output_numpy=True) as rows:
            assert next(rows) == [7]
            print(*map(os.path.realpath, glob.glob("/proc/self/fd/*")))
    """
    status, out, err = run_script(tmp_path, script)
    assert status == 0 and "/memfd:mdpipe-rings" in out, out + err
