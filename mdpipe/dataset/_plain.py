"""Arguments as JSON and back. What JSON cannot hold is marked `{"python": its name}`, and is never loaded."""

from __future__ import annotations

import enum
import importlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mdpipe._kernels import Transform
from mdpipe._ops.rowwise import describe_function
from mdpipe._shm.bfloat import is_numeric
from mdpipe._util.recorded import Recorded

_DTYPES = ("data_type", "dtype", "output_type")
_USERS_KEYS = ("class_indexing", "pad_info", "padded_sample", "roles")  # whose keys are no tags of ours
_TRANSFORM_HOMES = ("audio", "video", "vision.py_transforms")  # those whose names `vision` has too


def encode_arguments(arguments: Mapping[str, Any], most: float = math.inf) -> dict[str, Any]:
    """A list of more than `most` items is left out."""
    encoded: dict[str, Any] = {}
    for name, value in arguments.items():
        if name in _DTYPES:
            from mdpipe.transforms._dtypes import check_dtype

            dtype = check_dtype(name, value)
            encoded[name] = dtype.name if is_numeric(dtype) else dtype.str
        elif name in _USERS_KEYS and value is not None:
            encoded[name] = {key: _encode(each, most) for key, each in value.items()}
        elif name in ("prepend", "append") and isinstance(value, np.ndarray):  # their dtype matters
            encoded[name] = {"array": _encode(value, most), "dtype": value.dtype.str}
        elif name == "schema" and isinstance(value, dict):  # JSON already
            encoded[name] = value
        elif name in ("source", "data", "padded_samples"):
            encoded[name] = {"python": describe_function(value)}
        else:
            encoded[name] = _encode(value, most)
    return encoded


def _encode(value: Any, most: float) -> Any:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return {"enum": f"{kind.__name__}.{value.name}"}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.generic) or (kind is np.ndarray and not value.ndim):
        return _encode(value.item(), most)
    if value is None or kind in (bool, int, float, str):
        return value
    if value is Ellipsis or kind is slice:
        return None if value is Ellipsis else {"slice": _encode([value.start, value.stop, value.step], most)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if isinstance(value, list | tuple | range | set | frozenset | np.ndarray) and len(value) <= most:
        return [_encode(each, most) for each in (sorted(value) if kind in (set, frozenset) else value)]
    if isinstance(value, Recorded) and kind.__module__.startswith("mdpipe."):
        arguments = encode_arguments(value._arguments(), most)
        if isinstance(value, Transform):
            return {"tensor_op_name": value._public_name(), "tensor_op_params": arguments}
        return {"sampler_name": kind.__name__, **arguments}
    return {"python": describe_function(value)}


def python_objects(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each argument that holds a marked value, and that value's name."""

    def marks(value: Any) -> Iterator[Any]:
        if isinstance(value, dict) and "python" in value:
            yield value["python"]
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from marks(each)

    for name, value in arguments.items():
        inside = list(value.values()) if name in _USERS_KEYS and isinstance(value, dict) else value
        yield from ((name, mark) for mark in marks(inside))


def built_in(name: Any, base: type, *modules: str) -> Any:
    """A public class of mdpipe. A file can name nothing else."""
    for module in (importlib.import_module(f"mdpipe.{each}") for each in modules):
        found = getattr(module, name) if name in module.__all__ else None
        if isinstance(found, type) and issubclass(found, base):
            return found
    raise ValueError(f"{name!r:.80} is not built into mdpipe")


def decode_arguments(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError(f"arguments must be a JSON object, not {arguments!r:.80}")
    decoded = {}
    for name, value in arguments.items():
        users = name in _USERS_KEYS and isinstance(value, dict)
        if name == "schema":
            decoded[name] = value
        else:
            decoded[name] = {key: _decode(each) for key, each in value.items()} if users else _decode(value)
    return decoded


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "enum" in value:
        name, _, member = str(value["enum"]).partition(".")
        return built_in(name, enum.Enum, "vision.utils", "sources", "transforms")[member]
    if "slice" in value:
        return slice(*value["slice"])
    if "array" in value:
        return np.array(_decode(value["array"]), np.dtype(value["dtype"]))
    if "bytes" in value:
        return bytes.fromhex(value["bytes"])
    if "tensor_op_name" in value:
        home, _, name = str(value["tensor_op_name"]).rpartition(".")
        homes = [home] if home in _TRANSFORM_HOMES else [] if home else ["vision", "transforms"]
        transform = built_in(name, Transform, *homes)
        arguments = decode_arguments(value["tensor_op_params"])
        return transform(*arguments.pop("slices", ()), **arguments)
    arguments = decode_arguments(value)
    make, child = arguments.pop("sampler_name"), arguments.pop("child_sampler", None)
    sampler = built_in(make, Recorded, "samplers")(**arguments)
    if child is not None:
        sampler.add_child(child)
    return sampler
