"""The base of the built-in transforms, and their compilation into a chain."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mdpipe._kernels.chain import Chain, rows_of
from mdpipe._kernels.fusion import fuse
from mdpipe._kernels.libraries import is_pil
from mdpipe._kernels.step import Step
from mdpipe._seeding.draws import Draws, eager_draws
from mdpipe._util.recorded import Recorded

Operation = Callable[..., Any]

_NO_DRAWS = Draws(np.zeros(1, np.uint64))


class Transform(Recorded):
    """A built-in transform: give it to `map`, or call it on the columns of one row."""

    _step: Step
    _members: tuple[Operation, ...] = ()
    _is_sequence = False  # its members run in order, and nothing else happens

    def __call__(self, *columns: Any) -> Any:
        """Return the new value, or a tuple of them for several columns. Inputs are left alone."""
        if not columns:
            raise TypeError(f"{type(self).__name__} needs a value to transform")
        if not all(map(is_builtin, self._members)):
            results = self._call_members(columns)
        else:
            chain = self._chain
            draws = eager_draws() if chain.draws else _NO_DRAWS
            outputs = chain.run([[column] for column in columns], draws, np.empty)
            results = tuple(_owned(rows_of(output)[0], columns) for output in outputs)
        return results[0] if len(results) == 1 else results

    def _compile(self) -> Step:
        self._step.name = type(self).__name__
        return self._step

    def _call_members(self, columns: tuple[Any, ...]) -> tuple[Any, ...]:
        """The row-by-row form of a transform that holds Python functions."""
        return call_in_order(self._members, columns)

    @functools.cached_property
    def _chain(self) -> Chain:
        return compile_chain([self])

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_chain"}
        args, kwargs = self._given
        given = tuple(map(_dtype_by_name, args)), dict(zip(kwargs, map(_dtype_by_name, kwargs.values())))
        return state | {"_given": given}

    def __repr__(self) -> str:
        args, kwargs = self._given
        parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{type(self).__name__}({', '.join(parts)})"


def _dtype_by_name(argument: Any) -> Any:
    """Unpickling a framework's dtype would import the framework, which takes seconds."""
    mindspore, torch = sys.modules.get("mindspore"), sys.modules.get("torch")
    dtypes = getattr(mindspore, "Type", ()), getattr(torch, "dtype", ())
    return str(argument) if isinstance(argument, dtypes) else argument


def _owned(result: Any, inputs: tuple[Any, ...]) -> Any:
    if is_pil(result):
        return result.copy() if any(result is value for value in inputs) else result
    if not isinstance(result, np.ndarray):
        return result
    owner = result.base if isinstance(result.base, np.ndarray) else result
    shared = any(isinstance(value, np.ndarray) and np.may_share_memory(result, value) for value in inputs)
    return result.copy() if shared or not owner.flags.owndata or not result.flags.carray else result


def call_in_order(operations: Sequence[Operation], columns: tuple[Any, ...]) -> tuple[Any, ...]:
    for operation in operations:
        result = operation(*columns)
        columns = result if isinstance(result, tuple) else (result,)
    return columns


def _is_plain(op: object) -> bool:
    """False for a user's subclass that has its own `__call__`."""
    return isinstance(op, Transform) and type(op).__call__ is Transform.__call__


def is_builtin(op: object) -> bool:
    """Whether this is a transform that runs no user code."""
    return isinstance(op, Transform) and _is_plain(op) and all(map(is_builtin, op._members))


def flatten(operations: Sequence[Operation]) -> list[Operation]:
    """Open every Compose, however deeply nested."""
    flat: list[Operation] = []
    for op in operations:
        if isinstance(op, Transform) and op._is_sequence and _is_plain(op):
            flat += flatten(op._members)
        else:
            flat.append(op)
    return flat


def compile_chain(transforms: Sequence[Operation]) -> Chain:
    """Compile transforms for which `is_builtin` holds."""
    steps = []
    for op in flatten(transforms):
        if not isinstance(op, Transform) or not is_builtin(op):
            raise TypeError(f"{op!r} runs Python code, so it cannot be compiled")
        steps.append(op._compile())
    return Chain(fuse(steps))
