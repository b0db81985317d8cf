"""Objects that remember how they were made, so that a pipeline can be written as JSON."""

from __future__ import annotations

import inspect
from typing import Any


class Recorded:
    """Keeps the arguments given to the constructor."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._given = (args, kwargs)
        return self

    def _arguments(self) -> dict[str, Any]:
        """The given arguments by name; defaults are left out."""
        args, kwargs = self._given
        bound = inspect.signature(type(self).__init__).bind(self, *args, **kwargs)
        return dict(list(bound.arguments.items())[1:])
