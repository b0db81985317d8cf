"""The optional C kernels. Each function says whether it did the work; if not, it has written nothing."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

import numpy as np

from mdpipe._kernels.step import U8, Array

_TYPES = {"f": 0, "e": 1, "E": 2}  # float32, float16 and bfloat16, by dtype.char
_STREAMS_FROM_BYTES = 4 << 20


@functools.cache
def _load() -> tuple[Any, str]:
    try:
        module = importlib.import_module("mdpipe._kernels._native")
    except ImportError:
        return None, "the C extension was not built, which needs x86-64 and a C compiler"
    return (module, "") if module.suits_cpu() else (None, "the C extension needs a CPU with AVX2 and FMA")


def library() -> Any:
    return None if os.environ.get("MDPIPE_NATIVE") == "0" else _load()[0]


def status() -> str:
    if library():
        return "C, with AVX2"
    return f"NumPy and OpenCV: {_load()[1] or 'MDPIPE_NATIVE is 0'}"


def _streams(out: Array) -> bool:
    """Whether to write past the cache. Part of a large result would only push out what is still needed."""
    return bool(getattr(out.base, "nbytes", 0) >= _STREAMS_FROM_BYTES)


def tone(x: Array, factors: Array, planar: bool, out: Array) -> bool:
    """(..., H, W, C) bytes times `factors[0]` plus `factors[1]`, as (..., C, H, W) if `planar`."""
    if not (c := library()) or out.dtype.char not in _TYPES:
        return False
    pixels = np.ascontiguousarray(x).reshape(-1, x.shape[-3] * x.shape[-2], x.shape[-1])
    flat = out.reshape(-1).view(f"u{out.itemsize}")  # bfloat16 has no buffer format
    return bool(c.tone(pixels, flat, factors, _TYPES[out.dtype.char], planar, _streams(out)))


def enlarge(planes: Array, out: Array) -> bool:
    """Bilinear, for (n, H, W) float32."""
    return bool((c := library()) and c.enlarge(planes, out, _streams(out)))


def resize(x: Array, out: Array) -> bool:
    """Bilinear, for (n, H, W, C), with the bytes that OpenCV gives on x86-64."""
    return bool(
        x.dtype == U8 and out.flags.c_contiguous and (c := library()) and c.resize(x, out, _streams(out))
    )


def crop(x: Array, tops: Any, lefts: Any, flips: Any, fill: Any, out: Array) -> None:
    """A window of each (H, W, C) image, perhaps mirrored. It may reach outside. Ask `crops` first."""
    windows, blank = np.empty((len(x), 3), np.int64), np.empty(out.shape[1:], U8)
    windows[:, 0], windows[:, 1], windows[:, 2] = tops, lefts, flips
    blank.reshape(len(blank), -1)[...] = np.tile(np.array(fill).astype(U8), out.shape[2])
    served = library().crop(np.ascontiguousarray(x), out, windows, blank)
    assert served


def crops(x: Array) -> bool:
    """One row is better cut as a view."""
    return len(x) > 1 and x.dtype == U8 and x.shape[3] <= 4 and library() is not None
