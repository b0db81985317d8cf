"""Writing a file so that a reader sees the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import os
import sys


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".mdpipe-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def user_cache(name: str) -> str:
    """The path of a folder in mdpipe's part of the user's cache. It may not exist yet."""
    usual = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return os.path.abspath(os.path.join(os.environ.get("XDG_CACHE_HOME") or usual, "mdpipe", name))
