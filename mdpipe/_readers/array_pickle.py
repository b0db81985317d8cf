"""Loads a pickle of plain values and integer arrays without running any code, not even NumPy's."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class _Dtype:
    def __init__(self, code: Any, *flags: Any) -> None:
        self.code, self.byte_order = _text(code), "="

    def __setstate__(self, state: Any) -> None:
        self.byte_order = _text(state[1])


class _Array:
    """Keeps an array's parts. NumPy's own __setstate__ trusts them, and can crash on damaged ones."""

    def __init__(self, *placeholder: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        _, self.shape, self.dtype, self.fortran, self.data = state

    def build(self) -> NDArray[Any]:
        code = self.dtype.byte_order + self.dtype.code
        if not re.fullmatch(r"[<>|=][iu][1248]", code):
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}, not of integers")
        return np.frombuffer(self.data, code).reshape(self.shape, order="F" if self.fortran else "C")


class _BufferArray(_Array):
    def __init__(self, data: Any, dtype: Any, shape: Any, order: Any) -> None:
        self.data, self.dtype, self.shape, self.fortran = data, dtype, shape, order == "F"


class _Latin1:
    """Python 3 writes bytes under protocol 2 as a call that encodes a string."""

    def __new__(cls, text: str, encoding: str) -> Any:
        return text.encode("latin-1")


_STAND_INS = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _BufferArray,
    "_codecs.encode": _Latin1,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _STAND_INS.get(f"{module}.{name}".replace("numpy._core", "numpy.core"))
        if found is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are admitted")
        return found


def load_dict(data: bytes) -> dict[str, Any]:
    """The pickled dict, with str keys. Raises whatever the damage leads to."""
    # The unpickler allocates by the lengths and memo numbers that it reads; this pass checks them first.
    for number, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        is_put = opcode.name.endswith("PUT")
        if (is_put or opcode.name == "FRAME") and (argument or 0) > (number + 1 if is_put else len(data)):
            raise pickle.UnpicklingError(f"{opcode.name} {argument} is out of range")
    loaded = _Unpickler(io.BytesIO(data), encoding="bytes").load()
    if not isinstance(loaded, dict):
        raise pickle.UnpicklingError(f"it holds a {type(loaded).__name__}, not a dict")
    return {_text(key): each.build() if isinstance(each, _Array) else each for key, each in loaded.items()}
