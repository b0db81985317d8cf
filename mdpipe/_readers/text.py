"""Files with one row a line: plain text, and JSON Lines."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from mdpipe._readers.contract import Unreadable
from mdpipe._readers.files import DataFile, warn_passed_over
from mdpipe._readers.line_rows import LineReader, Parsed, Rows, filled
from mdpipe._readers.lines import Piece, TextFile, text_files
from mdpipe._shm.columns import Values

_SAMPLED_FILES = 16
_SAMPLED_BYTES = 2**18


def gather(
    file: TextFile,
    piece: Piece,
    records: Iterator[tuple[int, bytes]],
    parse: Callable[[bytes], Any],
    to_columns: Callable[[list[Any]], list[Values]],
) -> Iterator[Parsed]:
    """Parse (line index, bytes) records one by one. Yields columns of good rows, and each bad row alone."""
    rows: list[Any] = []
    for line, record in records:
        try:
            rows.append(parse(record))
        except ValueError as cause:
            if rows:
                yield to_columns(rows)
                rows = []
            yield Unreadable(file.error(piece, line, cause))
    if rows:
        yield to_columns(rows)


class TextReader(LineReader):
    columns = ("text",)

    def __init__(self, files: list[DataFile], encoding: str | None) -> None:
        super().__init__(text_files(files, encoding), encoding)
        self._counted_by = encoding

    def _rows(self, number: int, piece: Piece) -> Rows:
        lines = piece.data.split(b"\n")[:-1]
        return filled(lines, iter(lines))

    def _count(self, number: int, piece: Piece) -> int:
        lines = piece.data.split(b"\n")
        return len(lines) - lines.count(b"")

    def _parse(self, number: int, piece: Piece) -> Iterator[Parsed]:
        try:
            return iter([[list(filter(None, piece.data.decode().split("\n")))]])
        except UnicodeDecodeError:
            records = (each for each in enumerate(piece.data.split(b"\n")) if each[1])
            return gather(self._texts[number], piece, records, bytes.decode, lambda rows: [rows])


def _filled_lines(piece: Piece) -> Iterator[tuple[int, bytes]]:
    return ((number, line) for number, line in enumerate(piece.data.split(b"\n")) if line.strip())


def _finite_float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"it holds the number {text[:40]}, which does not fit float64")
    return value


_CHECKED_JSON = json.JSONDecoder(parse_float=_finite_float)
_PLAIN_JSON = json.JSONDecoder()
# One pattern for each of e and E: a search for a literal letter is much faster than for [eE].
_LONG_EXPONENTS = (re.compile(rb"e\+?\d{3}"), re.compile(rb"E\+?\d{3}"))


def _may_overflow(data: bytes) -> bool:
    """A float that is too large has an exponent of three digits, or else over 200 digits in a row."""
    hundreds = np.frombuffer(data, np.uint8, len(data) // 100 * 100).reshape(-1, 100)
    has_long_run = (hundreds - np.uint8(ord("0")) < 10).all(axis=1).any()
    return bool(has_long_run) or any(pattern.search(data) for pattern in _LONG_EXPONENTS)


def _decoder_for(data: bytes) -> json.JSONDecoder:
    """Where floats are many, one search of the whole text is cheaper than checking each."""
    has_many_floats = data.count(b".", 0, 4096) > 100
    return _PLAIN_JSON if has_many_floats and not _may_overflow(data) else _CHECKED_JSON


def _json_object(line: bytes, decoder: json.JSONDecoder = _PLAIN_JSON) -> dict[str, Any]:
    # Arrow's JSON reader gives a column one type, which would make a value depend on its neighbours.
    text = line.strip().decode()
    try:
        value, end = decoder.raw_decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one JSON value: {error.msg} (character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if end < len(text):
        raise ValueError(f"its JSON value is followed by {text[end : end + 20]!r}")
    if not isinstance(value, dict):
        raise ValueError(f"it must hold a JSON object, not {text[:20]!r}")
    return value


def _dense_if_alike(values: list[Any]) -> Values:
    kind = type(values[0])
    if kind not in (int, float, bool) or len(set(map(type, values))) > 1:
        return values
    try:
        return np.array(values, np.int64 if kind is int else kind)
    except OverflowError:
        return values


def _first_fields(texts: list[TextFile]) -> dict[str, None]:
    """The fields of the first rows of the first files, in order of appearance."""
    fields: dict[str, None] = {}
    problem = None
    for count, text in enumerate(texts):
        if count >= _SAMPLED_FILES and (fields or problem):
            break
        piece = text.head(_SAMPLED_BYTES)
        if piece.data.lstrip().startswith(b"["):
            raise text.error(
                piece, next(_filled_lines(piece))[0], "it begins a JSON array, not one object a line"
            )
        for number, line in _filled_lines(piece):
            try:
                fields.update(dict.fromkeys(_json_object(line)))
            except ValueError as cause:
                problem = problem or text.error(piece, number, cause)
    if not fields:
        raise problem or ValueError(
            f"{texts[0].file.path} has no JSON object with a field in its first lines"
        )
    return fields


def _document_keys(text: TextFile) -> set[str] | None:
    """Whether the file is one JSON document, and not JSON Lines.

    None: it is not. An empty set: it is. Otherwise it is one object on one line, which could be either, and
    these are its keys.
    """
    data = text.head(_SAMPLED_BYTES).data.strip()
    if data.startswith((b"[", b"{\n")):
        return set()
    try:
        keys = set(_json_object(data))
    except ValueError:
        return None
    if b"\n" in data:
        return set()
    return keys if len(data) < _SAMPLED_BYTES - 1 else None  # The sample is full, so more may follow.


def _without_documents(texts: list[TextFile], named: Collection[str]) -> list[TextFile]:
    """Passes over .json files that describe the parts beside them, unless the user named them."""
    suspects = (text for text in texts if text.file.path.lower().endswith(".json"))
    documents = {text: _document_keys(text) for text in suspects if text.file.path not in named}
    parts = [text for text in texts if documents.get(text) is None]
    if len(parts) == len(texts):
        return texts
    # A part can have a single row, but then it shares most of its fields with the other parts.
    parts = [text for text in parts if text.head().data.strip()] if any(documents.values()) else parts
    fields = _first_fields(parts).keys() if parts else None
    dropped = {
        text
        for text, keys in documents.items()
        if keys is not None and (not keys or (fields is not None and 2 * len(keys & fields) < len(keys)))
    }
    if len(dropped) == len(texts):
        return texts
    warn_passed_over(sorted(text.file.path for text in dropped), "a JSON document, not rows like the others")
    return [text for text in texts if text not in dropped]


class JsonlReader(LineReader):
    def __init__(
        self,
        files: list[DataFile],
        columns: Sequence[str] | None,
        encoding: str | None,
        named: Collection[str] = (),
    ) -> None:
        """`named` has the paths that the user gave one by one, and not by a folder or a glob."""
        texts = _without_documents(text_files(files, encoding), named)
        super().__init__(texts, (encoding, columns is None))
        self._counted_by = encoding
        fields = _first_fields(self._texts)
        self.columns = tuple(fields if columns is None else columns)
        self._known = frozenset(fields) if columns is None else None
        if unseen := [name for name in self.columns if name not in fields]:
            path = texts[0].file.path
            message = f"the first rows of {path} have no field {unseen}; they have {list(fields)}"
            if len(unseen) == len(self.columns):
                raise ValueError(message)
            logging.getLogger("mdpipe").warning("%s", message)

    def _rows(self, number: int, piece: Piece) -> Rows:
        lines = piece.data.split(b"\n")[:-1]
        return filled(lines, map(bytes.strip, lines))

    def _row(self, decoder: json.JSONDecoder, line: bytes) -> dict[str, Any]:
        row = _json_object(line, decoder)
        if self._known is not None and not self._known.issuperset(row):
            late = [name for name in row if name not in self._known]
            raise ValueError(
                f"it has the fields {late}, which the first rows lack; choose fields with `columns`"
            )
        return row

    def _columns(self, rows: list[dict[str, Any]]) -> list[Values]:
        return [_dense_if_alike([row.get(name) for row in rows]) for name in self.columns]

    def _parse(self, number: int, piece: Piece) -> Iterator[Parsed]:
        parse = partial(self._row, _decoder_for(piece.data))
        return gather(self._texts[number], piece, _filled_lines(piece), parse, self._columns)
