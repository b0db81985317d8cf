"""A profile as a JSON document. Its keys are the records' fields; one at its default is left out."""

from __future__ import annotations

import json
import os
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from mdpipe._report.profile import PipelineProfile, Profile
from mdpipe._tune.actions import CACHE

FORMAT = "mdpipe-profile"
VERSION = 2
# Version 2 only added fields. Their defaults are true of every older run, so version 1 is read as it is.
_READABLE = (1, VERSION)
MAX_FILE_BYTES = 128 * 2**20
_MAX_NUMBER = 2**63
_hints = cache(get_type_hints)


def render(profile: Profile) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **_plain(profile)}, separators=(",", ":")) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 6)
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if is_dataclass(value):
        pairs = ((each, getattr(value, each.name)) for each in fields(value))
        return {field.name: _plain(item) for field, item in pairs if item != field.default}
    return value


def load(path: str | os.PathLike[str]) -> Profile:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        return _parse(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)} cannot be read as a Profiler's samples: {error}") from None


def _parse(content: bytes) -> Profile:
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    if content.startswith(b"<!doctype html>"):
        raise ValueError("it is a page; the samples are the .json file beside it")
    try:
        document = json.loads(content)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        is_trace = isinstance(document, dict) and "traceEvents" in document
        raise ValueError("it is a trace, for Perfetto" if is_trace else f'it has no "format": "{FORMAT}"')
    if (version := document.get("version")) not in _READABLE:
        raise ValueError(f"its version is {version!r:.40}, and this mdpipe reads up to {VERSION}")
    profile: Profile = _typed(Profile, document, "the file")
    for at, pipeline in enumerate(profile.pipelines):
        _check(pipeline, f"pipelines[{at}]")
    return profile


def _typed(kind: Any, value: Any, where: str) -> Any:
    """`value` as the type that a field is annotated with."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _typed(parts[0], value, where)
    if origin is tuple and isinstance(value, list):
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        if len(kinds) == len(value):
            return tuple(_typed(*pair, f"{where}[{at}]") for at, pair in enumerate(zip(kinds, value)))
    elif origin is dict and isinstance(value, dict):
        return {key: _typed(parts[1], item, where) for key, item in value.items()}
    elif is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    elif kind in (int, float):
        if type(value) in (int, kind) and abs(value) < _MAX_NUMBER:  # false for NaN too
            return round(value, 6)
    elif type(value) is kind:
        return value
    raise ValueError(f"{where} cannot be {value!r:.60}")


def _record(kind: Any, value: dict[str, Any], where: str) -> Any:
    found = {}
    for field in fields(kind):
        if field.name in value:
            inner = field.name if kind is Profile else f"{where}.{field.name}"
            found[field.name] = _typed(_hints(kind)[field.name], value[field.name], inner)
        elif field.default is MISSING:
            raise ValueError(f"{where} has no {field.name}")
    return kind(**found)


def _check(pipeline: PipelineProfile, where: str) -> None:
    names, verdict = list(pipeline.captions), pipeline.verdict
    if not names or not pipeline.samples:
        raise ValueError(f"{where} has no ops or no samples")
    for window in [sample.window for sample in pipeline.samples] + ([verdict.window] if verdict else []):
        if [op.name for op in window.ops] != names:
            raise ValueError(f"{where} has a window with other ops than its captions")
        unread: set[str] = set()
        for op in window.ops:
            if not unread.issuperset(op.inputs) or len(set(op.inputs)) != len(op.inputs):
                raise ValueError(f"the ops of {where} do not form a tree, sources first")
            if min(op.workers, op.depth, op.concurrency) < 1:
                raise ValueError(f"{where} has an op with a size below 1")
            unread = unread.difference(op.inputs) | {op.name}
    if verdict and [name for name, _, _ in verdict.advice] != names:
        raise ValueError(f"{where} has advice for other ops than its captions")
    if not all(decision.op in names for decision in pipeline.decisions):
        raise ValueError(f"{where} has a decision on an op that it lacks")
    sizes = [each.new for each in pipeline.decisions if each.setting != CACHE or each.new < 0]
    sizes += [size for _, *advised in (verdict.advice if verdict else ()) for size in advised]
    if min(sizes, default=1) < 1:
        raise ValueError(f"{where} has a decision or advice with a size below 1")
