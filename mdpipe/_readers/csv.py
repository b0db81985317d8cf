"""CSV files. Arrow parses regular text; a piece with anything unusual in it is parsed row by row.

Arrow alone cannot report bad rows. It accepts a stray or unclosed quote and merges rows, fails a whole piece
at one bad number or byte, and numbers the rows that it does report by record and not by line.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mdpipe._readers.csv_header import Options, read_layout
from mdpipe._readers.csv_quoting import joins_whole_rows
from mdpipe._readers.csv_syntax import QUOTING_ADVICE, Syntax
from mdpipe._readers.files import DataFile, for_each, warn_passed_over
from mdpipe._readers.line_rows import LineReader, Parsed, Rows, filled
from mdpipe._readers.lines import HEAD_BYTES, Piece, TextFile, text_files, tidy
from mdpipe._readers.text import gather
from mdpipe._shm.columns import Values

MAX_RECORD_BYTES = 2**22
"""The limit for a record of several lines, without its last line. A split looks back this far for a quote."""
QUOTING_SAMPLE_BYTES = 2**23
"""How much is read, over all files, to see whether a TSV is quoted."""

# "1.000" does not match as an integer: in some locales it means a thousand.
_WHOLE = re.compile(r"([+-]?\d{1,30})(?:\.0{0,2})?")
_FLOAT32_MAX = 2.0**128 - 2.0**103  # From here on, rounding gives infinity.
# A column's type is str or a NumPy number type. int and float, the defaults, stand for these:
_DTYPES = {int: np.int32, float: np.float32}


@functools.cache
def _bounds(kind: type) -> tuple[float, float]:
    """The nearest values on either side that do not fit a NumPy number type."""
    if issubclass(kind, np.integer):
        return np.iinfo(kind).min - 1, np.iinfo(kind).max + 1
    return (-_FLOAT32_MAX, _FLOAT32_MAX) if kind is np.float32 else (-math.inf, math.inf)


def _too_large(name: str, kind: type, text: str) -> ValueError:
    wider = {"int32": "np.int64", "int64": 'np.uint64 or ""', "float32": "np.float64"}.get(
        kind.__name__, '""'
    )
    cause = f"column {name!r} holds {text[:40]}, which does not fit {kind.__name__}"
    return ValueError(f"{cause}; put {wider} at its place in `column_defaults`")


def _number(name: str, kind: type, text: str) -> int | float:
    text = text.strip()
    if not text:
        raise ValueError(f"column {name!r} is empty, and `column_defaults` makes it a number")
    low, high = _bounds(kind)
    if issubclass(kind, np.integer):
        if not (whole := _WHOLE.fullmatch(text)):
            raise ValueError(f"column {name!r} holds {text[:40]!r}, which is not a plain whole number")
        if not low < int(whole[1]) < high:
            raise _too_large(name, kind, text)
        return int(whole[1])
    try:
        value = float(text.replace("_", "?"))
    except ValueError:
        raise ValueError(f"column {name!r} holds {text[:40]!r}, which is not a number like 1234.5") from None
    if abs(value) >= high and not (math.isinf(value) and "inf" in text.lower()):
        raise _too_large(name, kind, text)
    return value


def _begins_in_quotes(text: TextFile, syntax: Syntax, offset: int) -> bool:
    """Whether the line at `offset` continues a quoted field.

    Scans the text before it twice: as if that began inside quotes, and as if outside. In real text both
    scans soon agree. If they do not, it looks further back, at most to the first row, which begins outside.
    """
    window = HEAD_BYTES
    while syntax.quoting and offset > text.start:
        start = text.line_start(offset - window)
        with text.open() as stream:
            stream.seek(start)
            data = stream.read(offset - start)
        data = tidy(data) if data else data
        answer = syntax.ends_in_quotes(data)
        if start == text.start or answer == syntax.ends_in_quotes(data, True):
            return answer
        if len(data) > MAX_RECORD_BYTES and b'"' not in data:
            return False  # A field this long is an error in the split where it begins.
        window = window * 8 + HEAD_BYTES
    return False


def _check_open_record(text: TextFile, syntax: Syntax, head: Piece, more_bytes: int) -> None:
    if len(head.data) + more_bytes > MAX_RECORD_BYTES:
        *_, (line, begun) = (0, b""), *syntax.records(head.data)
        if len(begun) + 1 + more_bytes > MAX_RECORD_BYTES:
            cause = f"a quote is still open after {MAX_RECORD_BYTES} bytes, the limit for a row's lines"
            raise text.error(head, line, f"{cause}. {QUOTING_ADVICE}")


def _close_quotes(
    text: TextFile, syntax: Syntax, head: Piece, rest: Iterator[Piece]
) -> tuple[bytes, Piece | None]:
    """Finish the record that `head` leaves open. Returns the rest of it, and the lines read beyond it."""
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
        quoting: bool | None = None,
    ) -> None:
        options = Options(delimiter, names, skip_rows, quoting)
        quoting_bytes = max(HEAD_BYTES, QUOTING_SAMPLE_BYTES // len(files))
        texts = text_files(files, encoding)
        found = for_each(lambda text: read_layout(text, options, quoting_bytes), texts, files)
        layouts = {text: layout for text, layout in zip(texts, found) if layout}
        if not layouts:
            raise ValueError(f"{files[0].path} has no header: it holds only blank or skipped lines")
        warn_passed_over([text.file.path for text in texts if text not in layouts], "no header and no rows")
        texts, self._layouts = list(layouts), list(layouts.values())
        files = [text.file for text in texts]
        self.columns = self._layouts[0].names
        for file, layout in zip(files, self._layouts):
            if set(layout.names) != set(self.columns):
                first = f"{files[0].path} has {list(self.columns)}"
                raise ValueError(f"{file.path} has the columns {list(layout.names)}, but {first}")
        if len(kinds) > len(self.columns):
            first = f"{files[0].path} has the columns {list(self.columns)}"
            raise ValueError(f"column_defaults has {len(kinds)} values, but {first}")
        dtypes = (_DTYPES.get(kind, kind) for kind in kinds)
        self._kinds = dict(zip(self.columns, itertools.chain(dtypes, itertools.repeat(str))))
        identity: tuple[Any, ...] = (delimiter, [kind.__name__ for kind in kinds], names, skip_rows, encoding)
        # The fingerprint has the quoting only where it is off, so that older states still load.
        if unquoted := [number for number, layout in enumerate(self._layouts) if not layout.syntax.quoting]:
            identity += (unquoted,)
        super().__init__(texts, identity)
        self._counted_by = (options, encoding, quoting_bytes)

    def prepare(self) -> None:
        super().prepare()
        importlib.import_module("pyarrow.csv")

    def _pieces(self, number: int, split: int, size: int | None = None) -> Generator[Piece, None, None]:
        """The records that begin in the split, with none cut in two between pieces."""
        text, syntax = self._texts[number], self._layouts[number].syntax
        start, end = text.span(split)
        if start == end:
            return
        with contextlib.closing(text.pieces(start, end, size)) as own:
            piece: Piece | None
            if _begins_in_quotes(text, syntax, start):
                _, piece = _close_quotes(text, syntax, Piece(b"", start, 0), own)
            else:
                piece = next(own, None)
            while piece is not None:
                following = None
                if syntax.ends_in_quotes(piece.data):
                    rest, following = _close_quotes(text, syntax, piece, own)
                    piece = replace(piece, data=piece.data + rest)
                    if following is None and end is not None:
                        with contextlib.closing(text.pieces(end, None, HEAD_BYTES)) as beyond:
                            rest, _ = _close_quotes(text, syntax, piece, beyond)
                        piece = replace(piece, data=piece.data + rest)
                if piece.data:
                    yield piece
                piece = following or next(own, None)

    def _records(self, number: int, piece: Piece) -> Iterator[tuple[int, bytes]]:
        syntax = self._layouts[number].syntax
        return (each for each in syntax.records(piece.data) if not syntax.is_blank(each[1]))

    def _rows(self, number: int, piece: Piece) -> Rows:
        syntax = self._layouts[number].syntax
        if syntax.has_a_record_a_line(piece.data):
            lines = piece.data.split(b"\n")[:-1]
            return filled(lines, map(bytes.strip, lines, itertools.repeat(syntax.blank_bytes)))
        found = list(self._records(number, piece))
        return [record for _, record in found], np.array([line for line, _ in found], np.int64)

    @functools.cached_property
    def _first_alike(self) -> NDArray[np.int64]:
        firsts: dict[object, int] = {}
        ways = (
            (
                tuple(each.names),
                each.width,
                each.quoting_assumed,
                syntax.delimiter,
                syntax.spaced,
                syntax.quoting,
            )
            for each in self._layouts
            for syntax in [each.syntax]
        )
        return np.array([firsts.setdefault(way, number) for number, way in enumerate(ways)], np.int64)

    def _parsed_as(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._first_alike[numbers]

    def _arrow_table(self, number: int, data: bytes) -> Any:
        """None unless Arrow's result is sure to equal that of the row-by-row parser."""
        import pyarrow as pa
        from pyarrow import csv

        layout = self._layouts[number]
        kinds = [self._kinds[name] for name in layout.names]
        has_integers = any(issubclass(kind, np.integer) for kind in kinds)
        if (has_integers and (b"0x" in data or b"0X" in data)) or not layout.syntax.is_regular(data):
            return None
        # Floats are read as float64, so that one too large for float32 can be told from an infinity.
        types = [pa.from_numpy_dtype(np.float64 if kind is np.float32 else kind) for kind in kinds]
        types += [pa.null()] * (layout.width - len(types))
        names = [str(place) for place in range(layout.width)]
        try:
            table = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(
                    delimiter=layout.syntax.delimiter,
                    quote_char='"' if layout.syntax.quoting else False,
                    newlines_in_values=True,
                ),
                csv.ConvertOptions(column_types=dict(zip(names, types)), null_values=[""]),
            )
        except pa.ArrowInvalid:
            return None
        if layout.quoting_assumed and b'"' in data and len(table) < data.count(b"\n"):
            return None  # A stray quote may have joined rows.
        return table.select([layout.names.index(name) for name in self.columns])

    def _arrow_columns(self, number: int, data: bytes) -> list[Values] | None:
        table = self._arrow_table(number, data)
        if table is None or any(column.null_count for column in table.columns):
            return None
        columns: list[Values] = []
        for column, kind in zip(table.columns, self._kinds.values()):
            values = column.to_numpy()
            if issubclass(kind, np.floating) and not (np.abs(values) < _bounds(cast(Any, kind))[1]).all():
                return None
            columns.append(values.tolist() if kind is str else values.astype(kind))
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
            if (
                layout.quoting_assumed
                and b"\n" in record
                and joins_whole_rows(layout.syntax, record, layout.width)
            ):
                cause = "a quote joins it to the lines below, though each looks like a whole row"
                raise ValueError(f"{cause}. {QUOTING_ADVICE}; if they are not, quoting=True")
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
                list(named[name]) if kind is str else np.array(named[name], kind)
                for name, kind in self._kinds.items()
            ]

        return gather(self._texts[number], piece, self._records(number, piece), parse, to_columns)
