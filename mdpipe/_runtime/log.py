"""The logger `mdpipe`, whose configuration is left to the application."""

from __future__ import annotations

import logging
import os
import sys

from mdpipe._runtime import ranks

logger = logging.getLogger("mdpipe")

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


def asked_level() -> int | None:
    name = os.environ.get("MDPIPE_LOG", "").strip().lower()
    if name and name not in _LEVELS:
        raise ValueError(f"MDPIPE_LOG must be one of {', '.join(_LEVELS)}, not {name!r}")
    return _LEVELS.get(name)


def log(level: int, text: str, final: bool = False) -> None:
    """A `final` line reaches stderr even where no logging is configured."""
    if (launch := ranks.detect()) is not None and launch.world_size > 1:
        text = f"[rank {launch.rank}] {text}"
    asked, configured = asked_level(), logger.hasHandlers()
    if configured and logger.isEnabledFor(level):
        logger.log(level, "%s", text)
    elif level >= asked if asked is not None else not configured and (final or logger.isEnabledFor(level)):
        print(f"[{logging.getLevelName(level)}] mdpipe: {text}", file=sys.stderr)
