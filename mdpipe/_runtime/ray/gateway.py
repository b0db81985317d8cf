"""The gateway process. It is to remote workers what the template is to local ones."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
from typing import Any, NoReturn

from mdpipe._runtime.channel import Channel, Closed
from mdpipe._runtime.messages import RemoteChunk
from mdpipe._runtime.ray.link import ShipRemote, gateway_channel
from mdpipe._runtime.ray.proxy import Proxy
from mdpipe._runtime.ray.session import RaySession, Shipment


def _with_hash_seed(runtime_env: str) -> str:
    """Actors hash strings as local workers do."""
    fields = json.loads(runtime_env)
    fields["env_vars"] = {"PYTHONHASHSEED": os.environ["PYTHONHASHSEED"], **fields.get("env_vars", {})}
    return json.dumps(fields)


def _serve(channel: Channel, segment_fd: int) -> None:
    lock = threading.Lock()

    def tell(message: Any) -> None:
        with lock:
            channel.send(message)

    # This thread never sends, or it and the template could each wait for the other to read.
    session = shipment = None
    while True:
        message = channel.receive()
        if type(message) is ShipRemote:
            fds = [] if message.refusal else [channel.fds.popleft() for _ in range(2)]
            shipment = Shipment(message, fds)
            for fd in fds:
                os.close(fd)
            address, runtime_env = message.plan.cluster.address, message.plan.cluster.runtime_env
            session = session or RaySession(address, _with_hash_seed(runtime_env), tell)
            continue
        assert session is not None and shipment is not None
        if type(message) is RemoteChunk:
            del session.held[message.number]
        else:
            proxy = Proxy(session, shipment, message, channel.fds.popleft(), segment_fd, tell)
            threading.Thread(target=proxy.serve, daemon=True).start()


def _crash(failed: threading.ExceptHookArgs) -> None:
    """A proxy thread that died unnoticed would leave its task waiting for ever."""
    threading.__excepthook__(failed)
    os._exit(1)


def main(fd: int, segment_fd: int) -> NoReturn:
    threading.excepthook = _crash
    try:
        for each in (fd, segment_fd):
            os.set_inheritable(each, False)
        _serve(gateway_channel(socket.socket(fileno=fd), carries_fds=True), segment_fd)
    except Closed:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)
