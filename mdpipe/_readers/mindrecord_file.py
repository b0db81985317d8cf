"""The layout of a MindRecord file: a JSON header, and then pages of one size.

A row has a raw part (its scalars and strings) and a blob (bytes and arrays), each after its 8-byte length.
Rows come in groups. A group's blobs fill a page, and its raw parts lie together in a page of another kind.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import tempfile
import urllib.parse
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.files import DataFile
from mdpipe._readers.shapes import Shape, check_shape

RAW, BLOB = 0, 1
PREFIX = 8
TYPES = ("int32", "int64", "float32", "float64", "string", "bytes")
_MAX_HEADER_BYTES = 2**27  # as in MindSpore
_FIRST_READ_BYTES = 2**16
_LENGTHS = """SELECT PAGE_OFFSET_RAW_END - PAGE_OFFSET_RAW, PAGE_OFFSET_BLOB_END - PAGE_OFFSET_BLOB
FROM INDEXES ORDER BY ROW_ID LIMIT ?"""


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    shape: Shape | None


@dataclass(frozen=True)
class Schema:
    fields: dict[str, Field]
    blobs: tuple[str, ...]  # the names of those in the blob, in its order


@dataclass(frozen=True, eq=False)
class Layout:
    firsts: NDArray[np.int64]
    """The first row of each group, and then the number of rows."""
    starts: NDArray[np.int64]
    """For RAW and for BLOB, the offset of each group."""
    sizes: NDArray[np.int64]

    @property
    def rows(self) -> int:
        return int(self.firsts[-1])


@dataclass(frozen=True)
class Header:
    schema: Schema
    layout: Layout
    names: list[str]
    """Those of all the files that were written together."""
    number: int


def _size(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**48:
        raise ValueError(f"{value!r:.40} is no size")
    return value


def _schema(document: Any) -> Schema:
    fields, blobs = {}, tuple(document["blob_fields"] or ())
    for name, entry in sorted(document["schema"].items()):
        if entry["type"] not in TYPES:
            raise ValueError(f"column {name!r} has the unknown type {entry['type']!r:.40}")
        shape = check_shape(name, entry["shape"]) if "shape" in entry else None
        if (name in blobs) != (entry["type"] == "bytes" or (shape is not None and entry["type"] != "string")):
            raise ValueError(f"blob_fields does not agree with the type of column {name!r}")
        fields[name] = Field(name, entry["type"], shape)
    if not fields or not set(blobs) <= set(fields):
        raise ValueError("its schema lacks columns")
    return Schema(fields, blobs)


def _layout(document: Any) -> Layout:
    first_page, page_bytes = _size(document["header_size"]), _size(document["page_size"])
    raw, groups = {}, []
    for page in document["page"] or ():
        start, used = _size(first_page + page_bytes * _size(page["page_id"])), _size(page["page_size"])
        if page["page_type"] == "BLOB_DATA":
            rows = _size(page["start_row_id"]), _size(page["end_row_id"])
            groups.append((*rows, _size(page["page_type_id"]), start, used))
        else:
            places = [(_size(group["offset"]), group["id"]) for group in page["row_group_ids"] or ()]
            for (offset, group), (end, _) in zip(places, [*places[1:], (used, 0)]):
                raw[group] = start + offset, end - offset
    firsts, spans = [0], []
    for first, end, group, start, used in sorted(each for each in groups if each[0] != each[1]):
        if first != firsts[-1] or not 0 < PREFIX * (end - first) <= min(used, raw[group][1]):
            raise ValueError(f"the page of rows {first} to {end} does not fit the others")
        firsts.append(end)
        spans.append([raw[group], (start, used)])
    starts, sizes = np.array(spans, np.int64).reshape(-1, 2, 2).T
    return Layout(np.array(firsts, np.int64), starts, sizes)


def header_of(file: DataFile) -> Header:
    data = file.read(0, _FIRST_READ_BYTES)
    end = PREFIX + int.from_bytes(data[:PREFIX], "little")
    if end > min(file.size, _MAX_HEADER_BYTES) or data[PREFIX : PREFIX + 1] != b"{":
        if file.read(max(0, file.size - 7), file.size) == b"ENCRYPT":
            raise ValueError(f"{file.path} is encrypted, which is not supported; decrypt it with MindSpore")
        raise ValueError(f"{file.path} is not a MindRecord file: it does not begin with a header")
    text = data[PREFIX:end] + (file.read(len(data), end) if end > len(data) else b"")
    try:
        document = json.loads(text)
        if document["version"] != "3.0":
            raise ValueError(f"its version is {document['version']!r:.40}, and only '3.0' can be read")
        names = [name.replace("\\", "/").rpartition("/")[2] for name in document["shard_addresses"]]
        if (number := _size(document["shard_id"])) >= len(names):
            raise ValueError("its shard_id is not among its shard_addresses")
        header = Header(_schema(document["schema"][0]), _layout(document), names, number)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"the header of {file.path} cannot be read: {cause}") from None
    needed = int((header.layout.starts + header.layout.sizes).max(initial=0))
    if max(needed, int(header.layout.sizes.sum())) > file.size:
        raise ValueError(f"{file.path} is cut short: its rows reach byte {needed}, and it has {file.size}")
    return header


def scan(file: DataFile) -> NDArray[np.int64]:
    """For the index: the running total of the sizes of all the raw parts, and then of all the blobs."""
    layout, sizes = header_of(file).layout, array("q", [0])
    for part in (RAW, BLOB):
        for start, size, rows in zip(
            layout.starts[part].tolist(), layout.sizes[part].tolist(), np.diff(layout.firsts)
        ):
            data, at = file.read(start, start + size), 0
            for left in reversed(range(rows)):
                length = PREFIX + int.from_bytes(data[at : at + PREFIX], "little")
                if at + length + PREFIX * left > size or (not left and at + length != size):
                    where = f"the record at byte {start + at} of {file.path}, or one before it in its page"
                    raise ValueError(f"{where}, has a length that does not fit the page")
                sizes.append(length)
                at += length
    return np.cumsum(sizes)


def from_database(file: DataFile) -> NDArray[np.int64] | None:
    """The same from FILE.db, which saves reading the data."""
    import sqlite3

    if (database := file.beside(f"{os.path.basename(file.path)}.db")) is None:
        return None
    layout = header_of(file).layout
    with contextlib.ExitStack() as stack, contextlib.suppress(sqlite3.Error, TypeError, ValueError):
        path = database.path
        if database.remote:
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="mdpipe-"))
            with database.open() as stream:
                while data := stream.read(2**22):
                    copy.write(data)
            copy.flush()
            path = copy.name
        address = f"file:{urllib.parse.quote(os.fsencode(path))}?mode=ro&immutable=1"
        connection = stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))
        # A view of this name could compute for ever.
        if connection.execute("SELECT type FROM sqlite_master WHERE name = 'INDEXES'").fetchall() == [
            ("table",)
        ]:
            found = np.fromiter(connection.execute(_LENGTHS, [layout.rows + 1]), "i8,i8").view(np.int64)
            sizes = found.reshape(layout.rows, 2).T
            totals = np.cumsum(np.concatenate([[0], *sizes]))
            ends = totals[np.array([layout.firsts, layout.firsts + layout.rows])]
            if ((sizes >= PREFIX) & (sizes <= file.size)).all() and (np.diff(ends) == layout.sizes).all():
                return totals
    logging.getLogger("mdpipe").warning("passed over %s: it does not fit its data file", database.path)
    return None
