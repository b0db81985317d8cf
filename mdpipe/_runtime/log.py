"""The logger `mdpipe`, whose configuration is left to the application."""

from __future__ import annotations

import logging
import os
import pickle
import sys
from contextlib import suppress

from mdpipe._runtime import ranks

logger = logging.getLogger("mdpipe")
_said_once: set[str] = set()

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


def asked_level() -> int | None:
    name = os.environ.get("MDPIPE_LOG", "").strip().lower()
    if name and name not in _LEVELS:
        raise ValueError(f"MDPIPE_LOG must be one of {', '.join(_LEVELS)}, not {name!r}")
    return _LEVELS.get(name)


def log(level: int, text: str, final: bool = False, once: bool = False) -> None:
    """A `final` line reaches stderr even where no logging is configured.

    A final warning is advice. A job starts many pipelines that would give the same, so it is given `once`.
    """
    if once or (final and level == logging.WARNING):
        if text in _said_once:
            return
        _said_once.add(text)
    if (launch := ranks.detect()) is not None and launch.world_size > 1:
        text = f"[rank {launch.rank}] {text}"
    asked, configured = asked_level(), logger.hasHandlers()
    if configured and logger.isEnabledFor(level):
        logger.log(level, "%s", text)
    elif level >= asked if asked is not None else not configured and (final or logger.isEnabledFor(level)):
        _to_stderr(f"[{logging.getLevelName(level)}] mdpipe: {text}\n")


def _to_stderr(line: str) -> None:
    if (stream := sys.stderr) is None:
        return
    with suppress(OSError, ValueError):  # a broken pipe, or closed
        if sys.__stderr__ is not None and stream is sys.__stderr__:
            stream.flush()
            # Unbuffered: if stderr is broken, a line left in its buffer makes Python exit with status 120.
            os.write(stream.fileno(), line.encode(stream.encoding, "backslashreplace"))
        else:
            stream.write(line)


def log_relayed(payload: bytes, said: set[str]) -> None:
    """A worker's log record, or a warning about the workers, which is given once."""
    content = pickle.loads(payload)
    if not isinstance(content, str):
        fields, written = content
        record = logging.makeLogRecord(fields)
        if record.name == logger.name:  # every worker of a pool finds the same things to warn of
            if record.getMessage() in said:
                return
            said.add(record.getMessage())
        target = logging.getLogger(record.name)
        if not written or target.hasHandlers():
            target.handle(record)
    elif content not in said:
        said.add(content)
        log(logging.WARNING, content)
