"""Nested plain values as bytes, without pickle, so that reading them back can run no code.

    the size of the JSON (uint32) | JSON | the bytes of arrays and byte strings

In the JSON, whatever is not None, a bool, a number or a string is a list that begins with its kind.
"""

from __future__ import annotations

import datetime
import decimal
import json
import math
from collections import OrderedDict
from typing import Any

import numpy as np

from mdpipe._shm import objects

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict)}
_TIMES: dict[str, Any] = {kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}


class NotPlain(TypeError):
    """Its text is the name of the value's type."""

    @classmethod
    def of(cls, value: Any) -> NotPlain:
        return cls(f"{type(value).__module__}.{type(value).__qualname__}")


def dtype_to_json(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject or dtype.metadata or dtype_from_json(_descr(dtype)) != dtype:
        raise NotPlain(f"NumPy array of {dtype}")
    return _descr(dtype)


def _descr(dtype: np.dtype[Any]) -> Any:
    return json.loads(json.dumps(np.lib.format.dtype_to_descr(dtype)))


def dtype_from_json(descr: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(descr)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("an array of objects")
    return dtype


def dump(value: Any) -> bytes:
    tail = bytearray()

    def stow(data: bytes) -> list[int]:
        tail.extend(data)
        return [len(tail) - len(data), len(tail)]

    def tree(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in _SEQUENCES.values():
            return [kind.__name__, *map(tree, value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, *([tree(key), tree(item)] for key, item in value.items())]
        if kind in (bytes, bytearray, np.bytes_):
            return [kind.__name__, *stow(value)]
        if kind is np.str_:
            return ["str_", str(value)]
        if kind is np.ndarray and value.dtype == object:
            return ["objects", value.shape, *map(tree, value.flat)]
        if kind is np.ndarray or isinstance(value, np.generic):
            form = "array" if kind is np.ndarray else "scalar"
            return [form, dtype_to_json(value.dtype), value.shape, *stow(value.tobytes())]
        if (array := objects.numpy_of(value)) is not None:
            return ["tensor", tree(array)]
        if kind in _TIMES.values():
            return [kind.__name__, *_time(value)]
        if kind is datetime.timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if kind in (decimal.Decimal, complex):
            return [kind.__name__, str(value)]
        raise NotPlain.of(value)

    text = json.dumps(tree(value), separators=(",", ":")).encode()
    return len(text).to_bytes(4, "little") + text + tail


def _time(value: Any) -> list[Any]:
    zone = getattr(value, "tzinfo", None)
    if zone is None or type(zone) is datetime.timezone:
        return [value.isoformat(), None, getattr(value, "fold", 0)]
    if type(zone).__module__ != "zoneinfo" or zone.key is None:
        raise NotPlain.of(zone)
    return [value.replace(tzinfo=None).isoformat(), zone.key, value.fold]


def load(data: bytes) -> Any:
    end = 4 + int.from_bytes(data[:4], "little")
    tail = memoryview(data)[end:]

    def value(tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        kind, *rest = tree
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(value, rest))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]((value(key), value(item)) for key, item in rest)
        if kind in ("array", "scalar"):
            descr, shape, start, stop = rest
            array: Any = np.ndarray(shape, dtype_from_json(descr), bytearray(tail[start:stop]))
            return array if kind == "array" else array[()]
        if kind == "objects":
            return np.fromiter(map(value, rest[1:]), object, math.prod(rest[0])).reshape(rest[0])
        if kind == "tensor":
            return objects.tensor_of(value(rest[0]))
        if kind in _TIMES:
            from zoneinfo import ZoneInfo

            text, zone, fold = rest
            time = _TIMES[kind].fromisoformat(text)
            time = time.replace(tzinfo=ZoneInfo(zone)) if zone else time
            return time.replace(fold=1) if fold else time
        if kind in _BYTES:
            return _BYTES[kind](bytes(tail[rest[0] : rest[1]]))
        return _SIMPLE[kind](*rest)

    return value(json.loads(data[4:end]))


_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray, "bytes_": np.bytes_}
_SIMPLE: dict[str, Any] = {
    "str_": np.str_,
    "timedelta": datetime.timedelta,
    "Decimal": decimal.Decimal,
    "complex": complex,
}
