"""The base of the built-in transforms, and their compilation into a chain."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mdpipe._kernels.annotated import Roles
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
    _home = ""  # its public module below mdpipe, if a class of `vision` has the same name
    _roles: Roles | None = None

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

    def _with_roles(self, roles: Roles) -> Transform:
        """A copy that takes several columns, and treats each as its role says."""
        from mdpipe._kernels.roles import check_step

        if not self._members:
            check_step(self._step, type(self).__name__)
        bound = copy.copy(self)
        bound._roles, bound._members = roles, give_roles(self._members, roles)
        return bound

    @classmethod
    def _public_name(cls) -> str:
        return f"{cls._home}.{cls.__name__}".lstrip(".")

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
        roles = "" if self._roles is None else f" for {[(role.kind, role.fill) for role in self._roles]}"
        return f"{self._public_name()}({', '.join(parts)}){roles}"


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


def give_roles(operations: Sequence[Operation], roles: Roles) -> tuple[Operation, ...]:
    """The user's functions stay as they are, and get every column."""
    return tuple(
        op._with_roles(roles) if isinstance(op, Transform) and _is_plain(op) else op for op in operations
    )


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
    steps, roles = [], None
    for op in flatten(transforms):
        if not isinstance(op, Transform) or not is_builtin(op):
            raise TypeError(f"{op!r} runs Python code, so it cannot be compiled")
        steps.append(op._compile())
        roles = op._roles
    if roles is not None:
        from mdpipe._kernels.roles import with_roles

        return Chain(with_roles(steps, roles))
    return Chain(fuse(steps))
