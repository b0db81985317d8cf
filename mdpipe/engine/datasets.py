"""Where MindSpore's scripts look for the dataset classes, as in `de.engine.datasets.BatchDataset`."""

from typing import Any as _Any

import mdpipe as _mdpipe

__all__ = list(_mdpipe.__all__)  # type: ignore[attr-defined]


def __getattr__(name: str) -> _Any:
    if name not in __all__:
        raise AttributeError(f"module 'mdpipe.engine' has no attribute {name!r}")
    return getattr(_mdpipe, name)
