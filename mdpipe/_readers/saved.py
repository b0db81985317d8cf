"""How `Dataset.save` writes the values that a format has no type for, and how they are read back.

In Parquet and Arrow, a field's metadata names its form. A tar shard begins with a member that names the
columns, and a field's last extension is its form.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import functools
import io
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
FORM, FORM_VERSION = b"mdpipe.saved", b"mdpipe.saved.version"
TAR_MEMBER = "__mdpipe__"
TAR_EXTENSIONS = ("", ".npy", ".txt", ".cls", ".json", ".bin", ".mdjson")

_TAG = "__mdpipe__"
_ISO_TYPES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}


def check_version(version: Any, where: str) -> None:
    if version != VERSION:
        raise ValueError(f"{where} was saved in version {version!r:.40}, and this mdpipe reads {VERSION}")


@functools.lru_cache(maxsize=1024)
def _npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def to_npy(array: NDArray[Any]) -> bytes:
    return _npy_header(array.dtype, array.shape) + array.tobytes()


@functools.lru_cache(maxsize=1024)
def _npy_layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def from_npy(data: bytes) -> NDArray[Any]:
    """`np.load` spends 50 µs on the header, which rows mostly share."""
    if data.startswith(b"\x93NUMPY\1\0"):
        start = 10 + int.from_bytes(data[8:10], "little")
        shape, is_fortran, dtype = _npy_layout(data[8:start])
        if not dtype.hasobject and dtype.itemsize and min(shape, default=0) >= 0:
            flat = np.frombuffer(data, dtype, math.prod(shape), start)
            return flat.reshape(shape, order="F" if is_fortran else "C")
    array: NDArray[Any] = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float) or isinstance(value, str):
        return value
    if kind is list:
        return [_tagged(each) for each in value]
    if kind is dict and _TAG not in value and all(isinstance(key, str) for key in value):
        return {key: _tagged(each) for key, each in value.items()}
    content: Any
    if kind is dict:
        tag, content = "dict", [[_tagged(key), _tagged(each)] for key, each in value.items()]
    elif kind is tuple:
        tag, content = "tuple", [_tagged(each) for each in value]
    elif isinstance(value, bytes):
        tag, content = "bytes", _text(value)
    elif (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        tag, content = "array" if kind is np.ndarray else "scalar", _text(to_npy(np.asarray(value)))
    elif kind in _ISO_TYPES.values():
        tag, content = kind.__name__, value.isoformat()
    elif kind is decimal.Decimal:
        tag, content = "decimal", str(value)
    else:
        what = "an array of objects" if kind is np.ndarray else f"a {kind.__name__}"
        raise TypeError(f"{what} cannot be saved without pickling; map it to arrays, text, bytes or dicts")
    return {_TAG: [tag, content]}


def to_json(value: Any) -> str:
    """Plain JSON where that keeps the value. Anything else in it becomes {"__mdpipe__": [type, content]}."""
    return json.dumps(_tagged(value), separators=(",", ":"))


def is_plain(text: str) -> bool:
    return _TAG not in text


_UNTAG: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "tuple": tuple,
    "bytes": base64.b64decode,
    "array": lambda text: from_npy(base64.b64decode(text)).copy(),
    "scalar": lambda text: from_npy(base64.b64decode(text))[()],
    "decimal": decimal.Decimal,
    **{name: kind.fromisoformat for name, kind in _ISO_TYPES.items()},
}


def _untagged(value: dict[str, Any]) -> Any:
    if _TAG not in value:
        return value
    tag, content = value[_TAG]
    return _UNTAG[tag](content)


def from_json(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_untagged)


_FORMS: dict[bytes, Callable[[Any], Any]] = {
    b"uint8": lambda data: np.frombuffer(data, np.uint8),
    b"tensor": lambda row: row["data"].reshape(row["shape"]),
    b"uint8 tensor": lambda row: np.frombuffer(row["data"], np.uint8).reshape(row["shape"]),
    b"npy": from_npy,
    b"json": from_json,
}


def restored(field: Any, values: Any) -> Any:
    """The values of an Arrow field as they were before they were saved. Other fields' are unchanged."""
    metadata = field.metadata or {}
    if FORM not in metadata:
        return values
    check_version(int(metadata.get(FORM_VERSION, 0)), f"the column {field.name!r}")
    try:
        return [None if value is None else _FORMS[metadata[FORM]](value) for value in values]
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise OSError(f"the column {field.name!r} is not as it was saved ({error!r:.200})") from error
