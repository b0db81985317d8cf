"""bfloat16, which NumPy gets from ml_dtypes and does not count as a kind of float."""

from __future__ import annotations

from typing import Any

import numpy as np


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_numeric(dtype: np.dtype[Any], kinds: str = "biufc") -> bool:
    return dtype.kind in kinds or is_bfloat16(dtype)
