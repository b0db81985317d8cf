"""The ways in which scripts name a dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from mdpipe._shm.bfloat import bfloat16, is_numeric


def check_dtype(name: str, value: Any) -> np.dtype[Any]:
    """A NumPy dtype from one of NumPy's spellings, or from a MindSpore or torch dtype."""
    spelling = value
    if type(value).__module__.partition(".")[0] in ("mindspore", "torch"):
        spelling = str(value)  # "Int32", "torch.int32"
    if isinstance(spelling, str) and len(spelling) > 3:
        spelling = spelling.rpartition(".")[2].lower().replace("string", "str")
    if isinstance(spelling, str) and spelling == "bfloat16":
        return bfloat16()
    try:
        dtype: np.dtype[Any] = np.dtype(object if spelling is None else spelling)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if not is_numeric(dtype) and dtype.kind not in "SU":
        raise TypeError(f"{name} must be a NumPy or MindSpore dtype, or the name of one, not {value!r}")
    return dtype
