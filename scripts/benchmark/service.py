"""An HTTP server on loopback that serves only so many requests at a time, and queues the rest."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Usage(NamedTuple):
    rate: float  # requests a second
    share: float  # of the most that the server could have served
    most_in_flight: int  # served or queued


class Server:
    def __init__(self, slots: int, service_s: float) -> None:
        self._slots, self._service_s = slots, service_s
        self._free = asyncio.Semaphore(slots)
        self._in_flight = 0
        self._reset()

    def _reset(self) -> None:
        self._since, self._served, self._busy_s, self._most = time.monotonic(), 0, 0.0, self._in_flight

    async def _answer(self, path: bytes) -> bytes:
        if path == b"/usage":
            seconds = time.monotonic() - self._since
            usage = Usage(self._served / seconds, self._busy_s / seconds / self._slots, self._most)
            self._reset()
            return json.dumps(usage).encode()
        self._in_flight += 1
        self._most = max(self._most, self._in_flight)
        async with self._free:
            began = time.monotonic()
            await asyncio.sleep(self._service_s)
            self._served, self._busy_s = self._served + 1, self._busy_s + time.monotonic() - began
        self._in_flight -= 1
        return path[1:]

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                body = await self._answer((await reader.readuntil(b"\r\n\r\n")).split()[1])
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    async def run(self, listener: socket.socket) -> None:
        """Until standard input closes, so that it cannot outlive its parent."""
        await asyncio.start_server(self._talk, sock=listener, backlog=1024)
        await asyncio.to_thread(sys.stdin.read)
        os._exit(0)  # with no word about requests that are still open


@contextlib.contextmanager
def serving(slots: int, service_s: float) -> Iterator[int]:
    """The port of a server in a process of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-I", __file__, *map(str, (listener.fileno(), slots, service_s))]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            yield listener.getsockname()[1]


def usage(port: int) -> Usage:
    """Since it was last asked for."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/usage")
        return Usage(*json.load(connection.getresponse()))


def client(port: int) -> Callable[[Any], int]:
    """A blocking read that gives its argument back, with a connection for each thread."""
    connections: dict[int, http.client.HTTPConnection] = {}

    def read(value: Any) -> int:
        if (thread := threading.get_ident()) not in connections:
            connections[thread] = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connections[thread].request("GET", f"/{value}")
        return int(connections[thread].getresponse().read())

    return read


if __name__ == "__main__":
    asyncio.run(Server(int(sys.argv[2]), float(sys.argv[3])).run(socket.socket(fileno=int(sys.argv[1]))))
