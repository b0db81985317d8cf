"""CSV files. Arrow parses regular text; a piece with anything unusual in it is parsed row by row."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mdpipe._ops.contracts import Values
from mdpipe._ops.readers.csv_header import read_layout
from mdpipe._ops.readers.csv_syntax import Syntax
from mdpipe._ops.readers.files import DataFile
from mdpipe._ops.readers.lines import HEAD_BYTES, Piece, TextFile, tidy
from mdpipe._ops.readers.text import LineReader, Parsed, gather

MAX_RECORD_BYTES = 2**22
"""For a record of several lines, less its last. It bounds how far a block looks back for an open quote."""

# 1.000 is left out: it may mean a thousand.
_WHOLE = re.compile(r"([+-]?\d{1,30})(?:\.0{0,2})?")
_FLOAT32_MAX = 2.0**128 - 2.0**103  # From here on, rounding gives infinity.
_DTYPES = {int: np.int32, float: np.float32}


def _number(name: str, kind: type, text: str) -> int | float:
    text = text.strip()
    if not text:
        raise ValueError(f"column {name!r} is empty, and `column_defaults` makes it a number")
    if kind is int:
        if not (whole := _WHOLE.fullmatch(text)):
            raise ValueError(f"column {name!r} holds {text[:40]!r}, which is not a plain whole number")
        if not -(2**31) <= int(whole[1]) < 2**31:
            raise ValueError(f"column {name!r} holds {text}, which does not fit int32")
        return int(whole[1])
    try:
        value = float(text.replace("_", "?"))
    except ValueError:
        raise ValueError(f"column {name!r} holds {text[:40]!r}, which is not a number like 1234.5") from None
    if abs(value) >= _FLOAT32_MAX and not (math.isinf(value) and "inf" in text.lower()):
        raise ValueError(f"column {name!r} holds {text[:40]}, which does not fit float32")
    return value


def _begins_in_quotes(text: TextFile, syntax: Syntax, offset: int) -> bool:
    """Whether the line at `offset` continues a quoted field.

    Scans the text before it as if that began inside quotes, and as if outside. Real text soon brings the
    two to one answer. If it does not, look further back, as far as the first row, where the state is known.
    """
    window = HEAD_BYTES
    while offset > text.start:
        start = text.line_start(offset - window)
        with text.open() as stream:
            stream.seek(start)
            data = stream.read(offset - start)
        data = tidy(data) if data else data
        answer = syntax.ends_in_quotes(data)
        if start == text.start or answer == syntax.ends_in_quotes(data, True):
            return answer
        if len(data) > MAX_RECORD_BYTES and b'"' not in data:
            return False  # A field this long is an error in the block where it begins.
        window = window * 8 + HEAD_BYTES
    return False


def _check_open_record(text: TextFile, syntax: Syntax, head: Piece, more_bytes: int) -> None:
    if len(head.data) + more_bytes > MAX_RECORD_BYTES:
        *_, (line, begun) = (0, b""), *syntax.records(head.data)
        if len(begun) + 1 + more_bytes > MAX_RECORD_BYTES:
            cause = f"a quote is still open after {MAX_RECORD_BYTES} bytes, the limit for a row's lines"
            raise text.error(head, line, cause)


def _close_quotes(
    text: TextFile, syntax: Syntax, head: Piece, rest: Iterator[Piece]
) -> tuple[bytes, Piece | None]:
    """Read on to the end of the record that `head` leaves open: its remainder, and what follows that."""
    taken = b""
    for piece in rest:
        _, record = next(syntax.records(piece.data, True))
        _check_open_record(text, syntax, head, len(taken) + record.rfind(b"\n") + 1)
        taken += record + b"\n"
        if not syntax.ends_in_quotes(record, True):
            lines = piece.lines_before + record.count(b"\n") + 1
            return taken, Piece(piece.data[len(record) + 1 :], piece.origin, lines)
    return taken, None


class CsvReader(LineReader):
    def __init__(
        self,
        files: list[DataFile],
        delimiter: str | None,
        kinds: Sequence[type],
        names: Sequence[str] | None,
        skip_rows: int,
        encoding: str | None,
    ) -> None:
        texts = [TextFile(file, encoding) for file in files]
        self._layouts = [read_layout(text, delimiter, names, skip_rows) for text in texts]
        self.columns = self._layouts[0].names
        for file, layout in zip(files, self._layouts):
            if set(layout.names) != set(self.columns):
                first = f"{files[0].path} has {list(self.columns)}"
                raise ValueError(f"{file.path} has the columns {list(layout.names)}, but {first}")
        if len(kinds) > len(self.columns):
            found = f"{files[0].path} has the columns {list(self.columns)}"
            raise ValueError(f"column_defaults has {len(kinds)} values, but {found}")
        self._kinds = dict(zip(self.columns, itertools.chain(kinds, itertools.repeat(str))))
        super().__init__(texts, (delimiter, [kind.__name__ for kind in kinds], names, skip_rows, encoding))

    def prepare(self) -> None:
        importlib.import_module("pyarrow.csv")

    def _pieces(self, number: int, block: int) -> Iterator[Piece]:
        """Whole records: those that begin in the block."""
        text, syntax = self._texts[number], self._layouts[number].syntax
        start, end = text.span(block)
        if start == end:
            return
        with contextlib.closing(text.pieces(start, end)) as own:
            piece: Piece | None
            if _begins_in_quotes(text, syntax, start):
                _, piece = _close_quotes(text, syntax, Piece(b"", start, 0), own)
            else:
                piece = next(own, None)
            while piece is not None:
                following = None
                if syntax.ends_in_quotes(piece.data):
                    rest, following = _close_quotes(text, syntax, piece, own)
                    piece = Piece(piece.data + rest, piece.origin, piece.lines_before)
                    if following is None and end is not None:
                        with contextlib.closing(text.pieces(end, None, HEAD_BYTES)) as beyond:
                            rest, _ = _close_quotes(text, syntax, piece, beyond)
                        piece = Piece(piece.data + rest, piece.origin, piece.lines_before)
                if piece.data:
                    yield piece
                piece = following or next(own, None)

    def _records(self, number: int, piece: Piece) -> Iterator[tuple[int, bytes]]:
        syntax = self._layouts[number].syntax
        return (each for each in syntax.records(piece.data) if not syntax.is_blank(each[1]))

    def _count(self, number: int, piece: Piece) -> int:
        table = self._arrow_table(number, piece.data)
        return sum(1 for _ in self._records(number, piece)) if table is None else len(table)

    def _arrow_table(self, number: int, data: bytes) -> Any:
        """None unless Arrow's result is sure to equal that of the row-by-row parser."""
        import pyarrow as pa
        from pyarrow import csv

        layout = self._layouts[number]
        has_hex = int in self._kinds.values() and (b"0x" in data or b"0X" in data)
        if has_hex or not layout.syntax.is_regular(data):
            return None
        arrow_types = {int: pa.int32(), float: pa.float64(), str: pa.string()}
        types = [arrow_types[self._kinds[name]] for name in layout.names]
        types += [pa.null()] * (layout.width - len(types))
        names = [str(place) for place in range(layout.width)]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(delimiter=layout.syntax.delimiter, newlines_in_values=True),
                csv.ConvertOptions(column_types=dict(zip(names, types)), null_values=[""]),
            )
        except pa.ArrowInvalid:
            return None
        return table.select([layout.names.index(name) for name in self.columns])

    def _arrow_columns(self, number: int, data: bytes) -> list[Values] | None:
        table = self._arrow_table(number, data)
        if table is None or any(column.null_count for column in table.columns):
            return None
        columns: list[Values] = []
        for column, kind in zip(table.columns, self._kinds.values()):
            values = column.to_numpy()
            if kind is float and not (np.abs(values) < _FLOAT32_MAX).all():
                return None
            columns.append(values.tolist() if kind is str else values.astype(_DTYPES[kind]))
        return columns

    def _parse(self, number: int, piece: Piece) -> Iterator[Parsed]:
        columns = self._arrow_columns(number, piece.data)
        if columns is not None:
            return iter([columns])
        layout = self._layouts[number]
        count = len(layout.names)
        numbers = [
            (at, name, self._kinds[name])
            for at, name in enumerate(layout.names)
            if self._kinds[name] is not str
        ]

        def parse(record: bytes) -> list[Any]:
            fields = layout.syntax.fields(record)
            if not count <= len(fields) <= layout.width or any(extra.strip() for extra in fields[count:]):
                delimiter = layout.syntax.delimiter
                raise ValueError(
                    f"it has {len(fields)} fields separated by {delimiter!r}, for {count} columns"
                )
            row: list[Any] = [field.decode() for field in fields]
            for place, name, kind in numbers:
                row[place] = _number(name, kind, row[place])
            return row

        def to_columns(rows: list[Any]) -> list[Values]:
            named = dict(zip(layout.names, zip(*rows)))
            return [
                list(named[name]) if kind is str else np.array(named[name], _DTYPES[kind])
                for name, kind in self._kinds.items()
            ]

        return gather(self._texts[number], piece, self._records(number, piece), parse, to_columns)
