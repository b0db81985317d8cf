"""A Ray cluster on loopback, for the tests and the benchmark.

Ray probes for its outward address and for cloud metadata, so it runs only in a network namespace that has
no other interface. Nothing here finds or ends a process by name.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

_BRING_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_worker_niceness": "0",  # or any other program starves the actors
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes every process give loopback as its address
}
# By default a dead node is noticed after about half a minute.
_QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "MDPIPE_LOOPBACK" in os.environ


def isolated(python: str, arguments: Sequence[str]) -> list[str] | None:
    """The command that runs Python in a new namespace, or None where none can be made."""
    for flags in ("-n", "-rn"):
        prefix = ["env", "MDPIPE_LOOPBACK=1", "unshare", flags, python, "-c", _BRING_UP, python]
        if not subprocess.run([*prefix, "-c", ""], capture_output=True, check=False).returncode:
            return [*prefix, *arguments]
    return None


def add_node(cluster: Any, cpus: int, store_bytes: int = 200 << 20, **options: Any) -> Any:
    return cluster.add_node(
        num_cpus=cpus, object_store_memory=store_bytes, node_ip_address="127.0.0.1", **options
    )


@contextlib.contextmanager
def cluster(cpus: Sequence[int], store_bytes: int = 200 << 20) -> Iterator[Any]:
    """A node for each count of CPUs; the first is the head. RAY_ADDRESS names it meanwhile."""
    if not is_isolated():
        raise RuntimeError("Ray is started only by a command from isolated()")
    os.environ.update(_VARIABLES)
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder  # or it would become the machine's default cluster
        nodes = Cluster(enable_token_auth=False)
        try:
            head = {
                "include_dashboard": False,
                "_system_config": dict(_QUICK_HEALTH_CHECKS),
            }
            for number, count in enumerate(cpus):
                add_node(nodes, count, store_bytes, **({} if number else head))
            os.environ["RAY_ADDRESS"] = nodes.address
            yield nodes
        finally:
            os.environ.pop("RAY_ADDRESS", None)
            ray.shutdown()
            nodes.shutdown()
