"""Running `async def` functions. A process has one event loop, so a client made in one call serves all."""

from __future__ import annotations

import contextvars
import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mdpipe._kernels.transform import call_in_order
from mdpipe._util.checks import is_async


@functools.cache
def _loop(pid: int) -> Any:
    """By process, since a fork must not share its parent's."""
    import asyncio

    return asyncio.new_event_loop()


def wait_for(awaitable: Awaitable[Any]) -> Any:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # debug mode in a notebook: a thread cannot run two loops
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as helper:
            return helper.submit(contextvars.copy_context().run, wait_for, awaitable).result()
    return _loop(os.getpid()).run_until_complete(awaitable)


def in_order(functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """One function that calls these one after another, each on the result of the last."""
    if len(functions) == 1:
        return functions[0]
    if not any(map(is_async, functions)):
        return lambda *values: call_in_order(functions, values)

    async def call(*values: Any) -> tuple[Any, ...]:
        for function in functions:
            result = await function(*values) if is_async(function) else function(*values)
            values = result if isinstance(result, tuple) else (result,)
        return values

    return call


def then(function: Callable[..., Any], after: Callable[[Any], Any]) -> Callable[..., Any]:
    """`after(function(...))`, which is a coroutine function if `function` is one."""

    async def call(*values: Any) -> Any:
        return after(await function(*values))

    return call if is_async(function) else lambda *values: after(function(*values))


def call_now(function: Callable[..., Any], *values: Any) -> None:
    """For `worker_init`, which may be `async def`."""
    if inspect.isawaitable(result := function(*values)):
        wait_for(result)
