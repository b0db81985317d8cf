"""The name that MindSpore 1.x scripts use for `mdpipe`: `import mdpipe.engine as de`."""

from typing import Any as _Any

import mdpipe as _mdpipe
from mdpipe.engine import datasets as datasets

__all__ = list(_mdpipe.__all__)  # type: ignore[attr-defined]


def __getattr__(name: str) -> _Any:
    return getattr(datasets, name)
