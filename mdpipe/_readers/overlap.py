"""Opening many small files while a dataset is made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_THREADS = 32


def each_of(function: Callable[[_Item], _Result], items: Sequence[_Item], remote: bool) -> list[_Result]:
    """The function's result for each item. Calls that wait for a server overlap."""
    if not remote:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_THREADS, "mdpipe-open") as threads:
        return list(threads.map(function, items))
