"""What mdpipe finds on this machine. It imports no framework: versions come from package metadata."""

from __future__ import annotations

import mmap
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata, util
from typing import NamedTuple

from mdpipe._kernels import native, turbojpeg
from mdpipe._metrics.text import show_bytes
from mdpipe._runtime import limits, ranks
from mdpipe._shm import segment

_REQUIRED = (
    "charset-normalizer", "cloudpickle", "ml-dtypes", "multiprocess", "numpy", "psutil", "pyarrow",
    "simplejpeg", "threadpoolctl", "tqdm", "xopen", "xxhash",
)  # fmt: skip
_OPENCV = tuple(f"opencv{part}-python{end}" for part in ("", "-contrib") for end in ("-headless", ""))
_OPTIONAL = ("pillow", "torch", "torchvision", "jax", "datasets", "ray", "mindspore")
_PROBE_BYTES = 1 << 20


class Finding(NamedTuple):
    topic: str
    text: str
    healthy: bool = True


def examine(version: str, portable: bool) -> Iterator[Finding]:
    yield Finding("mdpipe", f"{version}, in {os.path.dirname(os.path.dirname(__file__))}")
    yield Finding("Python", f"{platform.python_version()}, {sys.executable}")
    yield Finding("System", platform.platform())
    yield from _budgets()
    yield _shared_memory(portable)
    delays = os.path.exists("/proc/self/schedstat")
    yield Finding("Waits for a core", "measured" if delays else "estimated: there is no schedstat in /proc")
    yield from _packages()
    yield Finding("Image kernels", native.status())
    regions = "by region" if turbojpeg.library() else "whole; libjpeg-turbo 3.1 or later would be faster"
    yield Finding("JPEG crops", f"decoded {regions}")
    switches = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("MDPIPE_"))
    yield Finding("Environment", " ".join(switches) or "no MDPIPE_ variable is set")


def _budgets() -> Iterator[Finding]:
    launch, share = ranks.detect(), ranks.host_share()
    budget = limits.detect(None, None, share.ranks)
    if doubt := ranks.doubt():
        yield Finding("Rank", f"cannot be told: {doubt}")
    elif launch:
        sharing = f"{share.ranks} {'are assumed to ' * share.assumed}share this host"
        yield Finding("Rank", f"{launch.rank} of {launch.world_size}; {sharing}")
    yield Finding("CPU budget", f"{budget.cores:.3g} cores; the host has {os.cpu_count()}")
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield Finding("Memory budget", f"{show_bytes(budget.memory_bytes)}; the host has {show_bytes(host)}")
    yield Finding("Process budget", f"{budget.processes} workers")


def _shared_memory(portable: bool) -> Finding:
    """Makes a segment as a pipeline does, writes to it through a mapping, and gives the pages back."""
    try:
        if portable:
            folder = tempfile.gettempdir()
            kind = f"unlinked files in {folder}, which has {show_bytes(shutil.disk_usage(folder).free)} free"
        else:
            kind = "memfd, which the size of /dev/shm does not limit"
        with closing(segment.create(portable)) as file:
            fd, offset = file.fd, segment.STATUS_TABLE_BYTES
            segment.reserve(fd, offset, _PROBE_BYTES, portable)
            with mmap.mmap(fd, _PROBE_BYTES, offset=offset) as view:
                view[:] = b"\1" * _PROBE_BYTES
            segment.punch(fd, offset, _PROBE_BYTES)
            freed = os.pread(fd, 1, offset) == b"\0"
    except OSError as error:
        return Finding("Shared memory", f"a segment cannot be made: {error}", healthy=False)
    return Finding("Shared memory", f"{kind}; freed slots {'go back to the system' if freed else 'are kept'}")


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in names:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _packages() -> Iterator[Finding]:
    required, opencv = _installed(_REQUIRED), _installed(_OPENCV)
    for topic, found in (("Libraries", required | opencv), ("Optional", _installed(_OPTIONAL))):
        yield Finding(topic, ", ".join(f"{name} {version}" for name, version in found.items()) or "none")
    missing = [name for name in _REQUIRED if name not in required]
    if not opencv and util.find_spec("cv2") is None:  # a system's own build has no metadata
        missing.append(_OPENCV[0])
    if missing:
        yield Finding("Missing", ", ".join(missing), healthy=False)
