"""A worker's error as one that both `except PipelineError` and the handlers written for torch catch."""

from __future__ import annotations

import functools
from typing import Any

from mdpipe._plan.errors import PipelineError


def _reduce(error: PipelineError) -> Any:
    return PipelineError, (str(error), error.op, error.row, error.traceback, error.path)


@functools.cache
def _both(kind: type[Exception]) -> Any:
    members = {"__module__": "mdpipe", "__str__": Exception.__str__, "__reduce__": _reduce}
    return type(kind.__name__, (PipelineError, kind), members)


def also_of_its_own_type(error: PipelineError, original: BaseException | None) -> PipelineError:
    error.__cause__ = original
    if not isinstance(original, Exception) or isinstance(original, StopIteration | type(error)):
        return error
    try:
        kind = _both(type(original))  # type: ignore[arg-type,unused-ignore]
        both: PipelineError = (OSError if isinstance(original, OSError) else kind).__new__(kind)
        both.args, both.__cause__ = error.args, original
        vars(both).update(vars(original), **vars(error))
        for name in ("errno", "strerror", "filename") if isinstance(original, OSError) else ():
            setattr(both, name, getattr(original, name))
    except Exception:  # a type that cannot be derived from
        return error
    return both
