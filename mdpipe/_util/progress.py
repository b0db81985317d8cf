"""A progress bar on standard error, for work that turns out to be long."""

from __future__ import annotations

import sys
import threading

from tqdm import tqdm

DELAY_S = 2.0


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm leaves a thread behind


_Bar.set_lock(threading.RLock())  # Making tqdm's own would fix the host's multiprocessing start method.


def progress(title: str, total: int | None, unit: str) -> _Bar:
    on_screen = sys.stderr is not None and sys.stderr.isatty()
    return _Bar(
        desc=f"mdpipe: {title}",
        total=total,
        unit=unit,
        unit_scale=True,
        delay=DELAY_S if on_screen else 5 * DELAY_S,
        mininterval=0.2 if on_screen else 5 * DELAY_S,
        disable=sys.stderr is None,
    )
