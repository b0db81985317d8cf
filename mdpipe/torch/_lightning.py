"""What Lightning's training loop does with a loader and does not tell it.

It reads a batch ahead of a loader that has no length, and never reads the end of one that has. On resume it
calls `iter` before it sets the sampler's epoch. Its calls are those of a plain loop, for which the right
answers differ, and it offers a loader no hook, so the loop is looked for among the callers.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


def _fit_loop(loader: object) -> Any:
    """The loop that this call comes from, if it trains on the loader."""
    frame = inspect.currentframe() if any(name in sys.modules for name in _MODULES) else None
    while frame is not None:
        if frame.f_globals.get("__name__") in _MODULES:
            loop = frame.f_locals.get("self")
            loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
            if any(each is loader for each in loaders):
                return loop
        frame = frame.f_back
    return None


def is_resuming(loader: object) -> bool:
    loop = _fit_loop(loader)
    return loop is not None and bool(getattr(loop, "is_resuming", False) or loop.restarting)


def reading(loader: object) -> tuple[bool, bool]:
    """Whether the loop holds a batch that it has not trained on, and whether it has ended the epoch."""
    fetcher = getattr(_fit_loop(loader), "_data_fetcher", None)
    ahead = bool(getattr(fetcher, "batches", ()))
    return ahead, not ahead and bool(getattr(fetcher, "done", False))
