"""Many small members of a tar archive at once, by array operations.

It knows only the usual headers, and stops before any other. `tar.py` then reads that one, or names its fault.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.tar import BLOCK_BYTES, PAX_MATTERS

Ints = NDArray[np.int64]

_MAGIC = int.from_bytes(b"usta", "little")
_NAME_BYTES = 100
_EVEN_BYTES = np.uint64(0x00FF00FF00FF00FF)


class Members(NamedTuple):
    """Those that belong to samples."""

    keys: NDArray[np.bytes_]
    fields: NDArray[np.bytes_]  # in the case that they have
    starts: Ints  # of their content
    sizes: Ints
    ends: Ints  # where the next header lies


def _octal(digits: NDArray[np.uint8]) -> Ints:
    """-1 where one is no digit."""
    values = digits - np.uint8(ord("0"))
    return np.where((values < 8).all(axis=1), values @ 8 ** np.arange(digits.shape[1])[::-1], -1)


def _checksums(headers: NDArray[np.uint8]) -> Ints:
    """The sum of each header's bytes, with its own field as spaces. Four lanes of 16 bits add at once."""
    words = headers.view(np.uint64)
    lanes = ((words & _EVEN_BYTES) + (words >> np.uint64(8) & _EVEN_BYTES)) @ np.ones(64, np.uint64)
    sums: Ints = lanes.view(np.uint16).reshape(-1, 4) @ np.ones(4, np.int64)
    return sums - headers[:, 148:156] @ np.ones(8, np.int64) + 8 * ord(" ")


def _texts(rows: NDArray[np.uint8]) -> NDArray[np.bytes_]:
    return np.ascontiguousarray(rows).view(f"S{rows.shape[1]}")[:, 0]


def members(data: bytes) -> Members | None:
    """The whole members from the front of `data`, which begins with a header. None if there is none."""
    blocks = np.frombuffer(data, np.uint8, len(data) - len(data) % BLOCK_BYTES).reshape(-1, BLOCK_BYTES)
    places = np.flatnonzero(blocks[:, 257:261].copy().view("<u4")[:, 0] == _MAGIC)
    headers = blocks[places]
    sizes, kinds = _octal(headers[:, 124:135]), headers[:, 156]
    nexts = places + 1 + -(-sizes // BLOCK_BYTES)
    sums = _checksums(headers)
    is_file, is_pax = kinds == ord("0"), (kinds == ord("x")) & (sizes > 0) & (sizes <= BLOCK_BYTES)
    is_usual = (places == np.append(0, nexts[:-1])) & (nexts <= len(blocks)) & (sizes >= 0)
    is_usual &= (_octal(headers[:, 148:154]) == sums) & ~headers[:, [135, 154, 345]].any(axis=1)
    is_usual &= is_file | is_pax | ((kinds == ord("5")) & (sizes == 0))
    count = int(np.argmin(np.append(is_usual, False)))
    chosen = np.flatnonzero(is_file[:count])
    if not len(chosen) or PAX_MATTERS(blocks[places[:count][is_pax[:count]] + 1].tobytes()):
        return None
    if (parts := _split(headers[chosen, :_NAME_BYTES])) is None:
        return None
    keys, fields, counts = parts
    chosen = chosen[counts]
    found = keys[counts], fields[counts], (places[chosen] + 1) * BLOCK_BYTES, sizes[chosen]
    return Members(*found, nexts[chosen] * BLOCK_BYTES) if len(chosen) else None


def _split(names: NDArray[np.uint8]) -> tuple[Any, Any, NDArray[np.bool_]] | None:
    """As `samples.key_and_field`: the keys, the fields, and which names have them."""
    lengths = np.count_nonzero(names, axis=1)
    names = names[:, : lengths.max() + 1]
    columns = np.arange(names.shape[1], dtype=np.uint8)
    starts = ((names == ord("/")) * (columns + 1)).max(axis=1)
    dots = ((names == ord(".")) & (columns >= starts[:, None])).argmax(axis=1)
    counts = dots > starts
    has_gaps = (((names != 0) & (columns < lengths[:, None])).sum(axis=1) != lengths).any()
    if has_gaps or (counts & (names[:, :2] == ord("_")).all(axis=1)).any():
        return None
    after = dots[:, None] + 1 + np.arange(max(1, (lengths - dots - 1).max()))
    fields = np.take_along_axis(names, np.minimum(after, names.shape[1] - 1), 1) * (after < lengths[:, None])
    return _texts(names * (columns < dots[:, None])), _texts(fields), counts


def sample_ends(data: bytes) -> list[int]:
    """Of the samples from the front that another is seen to follow."""
    found = members(data)
    return [] if found is None else found.ends[:-1][found.keys[:-1] != found.keys[1:]].tolist()


def alike(rows: list[bytes]) -> tuple[list[bytes], dict[str, list[bytes]]] | None:
    """Each row's key, and each field's contents, if each row is one sample and all have the same fields."""
    data = b"".join(rows)
    if (found := members(data)) is None or len(found.keys) % len(rows):
        return None
    tables: list[NDArray[Any]] = [each.reshape(len(rows), -1) for each in found]
    keys, fields, starts, sizes, ends = tables
    names = [name.decode("utf-8", "surrogateescape").lower() for name in fields[0].tolist()]
    if len(set(names)) < len(names) or (fields != fields[0]).any() or (keys != keys[:, :1]).any():
        return None
    if not np.array_equal(ends[:, -1], np.cumsum(list(map(len, rows)))):
        return None
    spans = zip(names, starts.T.tolist(), (starts + sizes).T.tolist())
    return keys[:, 0].tolist(), {name: [data[a:b] for a, b in zip(low, high)] for name, low, high in spans}
