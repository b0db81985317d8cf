"""Rows as a tar shard that the webdataset package reads too: a member for each value."""

from __future__ import annotations

import json
import re
import tarfile
from typing import Any, BinaryIO

import numpy as np

from mdpipe._readers import saved, tar
from mdpipe._readers.fields import decoder_of
from mdpipe._readers.samples import KEY, key_and_field

# Extensions that the webdataset package would decode or unpickle, and so must not hold other bytes.
_CLAIMED = re.compile(r"(^|\.)(pkl|pickle|pyd|pth|ten|tb|mp|msg|npz|cbor)$")


def _stems(names: tuple[str, ...]) -> dict[str, str]:
    """What each column's fields begin with: its name, as far as a field can hold it and it is distinct."""
    stems: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        stem = re.sub(r"[^a-z0-9_.-]", "_", name.lower()).strip("_.")[:60] or "column"
        while not taken.isdisjoint(fields := {stem + ending for ending in saved.TAR_EXTENSIONS}):
            stem += "_"
        stems[name] = stem
        taken |= fields
    return stems | ({KEY: KEY} if KEY in names else {})


def _encoded(value: Any) -> tuple[str, bytes]:
    if type(value) is bytes:
        return "bin", value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        is_integer = not value.ndim and value.dtype == np.int64
        return ("cls", b"%d" % value.item()) if is_integer else ("npy", saved.to_npy(value))
    if isinstance(value, str):
        try:
            return "txt", value.encode()
        except UnicodeEncodeError:  # a lone surrogate, which JSON can escape
            pass
    text = saved.to_json(value)
    return "json" if saved.is_plain(text) else "mdjson", text.encode()


def _fields(stem: str) -> dict[str, str]:
    """The field for each kind of value: the bare stem if that is read as this kind, as `jpg` or `txt` is."""
    own = None if _CLAIMED.search(stem) else decoder_of(stem)
    kinds = [ending[1:] for ending in saved.TAR_EXTENSIONS[1:]]
    return {kind: stem if decoder_of(kind) is own else f"{stem}.{kind}" for kind in kinds}


def _add(file: BinaryIO, name: str, content: bytes) -> None:
    if len(content) > tar.MAX_MEMBER_BYTES:
        raise ValueError(f"{name} would have {len(content)} bytes; the limit is {tar.MAX_MEMBER_BYTES}")
    member = tarfile.TarInfo(name)
    member.size = len(content)
    file.writelines([member.tobuf(encoding="utf-8"), content, bytes(-len(content) % tar.BLOCK_BYTES)])


def _checked_key(key: Any, before: str, number: int) -> str:
    is_text = isinstance(key, str) and "\0" not in key
    if not is_text or key_and_field(f"{key}.x".encode("utf-8", "surrogateescape")) != (key, "x"):
        rule = "a key is a path with no dot in its last part"
    elif key == before:
        rule = "the row before has it too, and they would be read as one"
    else:
        return str(key)
    raise ValueError(f"row {number} has the {KEY} {key!r:.80}, but {rule}; rename or drop that column")


def write_tar(file: BinaryIO, names: tuple[str, ...], rows: list[tuple[Any, ...]], first: int) -> None:
    if names == (KEY,):
        raise ValueError(f"a sample needs a column besides {KEY}")
    stems = _stems(names)
    _add(file, saved.TAR_MEMBER, json.dumps({"version": saved.VERSION, "columns": stems}).encode())
    columns = [(place, _fields(stems[name])) for place, name in enumerate(names) if name != KEY]
    key, own = "", names.index(KEY) if KEY in names else None
    for number, row in enumerate(rows, first):
        key = f"{number:012}" if own is None else _checked_key(row[own], key, number)
        for place, fields in columns:
            try:
                kind, content = _encoded(row[place])
            except TypeError as error:
                raise TypeError(f"column {names[place]!r}, in row {number}: {error}") from None
            _add(file, f"{key}.{fields[kind]}", content)
    file.write(bytes(2 * tar.BLOCK_BYTES))
