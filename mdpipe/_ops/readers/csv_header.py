"""Working out a CSV file's delimiter, header and width from its first rows."""

from __future__ import annotations

import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mdpipe._ops.readers.csv_syntax import Syntax
from mdpipe._ops.readers.lines import Piece, TextFile

_SAMPLE_ROWS = 100
_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Layout:
    syntax: Syntax
    names: tuple[str, ...]
    width: int
    """Fields in a row. Those past the names come from trailing delimiters, and must be empty."""


@dataclass(frozen=True)
class _Row:
    line: int
    next_line: int
    fields: list[bytes]
    problem: ValueError | None

    @property
    def filled(self) -> int:
        return sum(1 for field in self.fields if field.strip())


def _sample(syntax: Syntax, piece: Piece) -> list[_Row]:
    rows = []
    records = (each for each in syntax.records(piece.data) if not syntax.is_blank(each[1]))
    for line, record in itertools.islice(records, _SAMPLE_ROWS):
        try:
            fields, problem = syntax.fields(record), None
        except ValueError as error:
            fields, problem = [], error
        rows.append(_Row(line, line + record.count(b"\n") + 1, fields, problem))
    return rows


def _usual_width(rows: list[_Row]) -> int:
    """The commonest number of fields; in a tie, the one that comes first."""
    widths = Counter(len(row.fields) for row in rows if row.fields)
    return widths.most_common(1)[0][0] if widths else 0


def _syntax(delimiter: str, piece: Piece, has_header: bool) -> Syntax:
    """A header with a space after each delimiter shows that such spaces are not data."""
    first, *rest = piece.data.lstrip(b"\n").partition(b"\n")[0].split(delimiter.encode())
    spaced = has_header and bool(first and rest) and all(re.match(rb" \S", name) for name in rest)
    return Syntax(delimiter, spaced)


def _guess_syntax(text: TextFile, piece: Piece, names: Sequence[str] | None) -> Syntax:
    """The delimiter under which most rows have one number of fields, above one."""
    scores = {}
    for delimiter in _DELIMITERS:
        syntax = _syntax(delimiter, piece, names is None)
        rows = _sample(syntax, piece) if delimiter.encode() in piece.data else []
        widths = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
        if not widths:
            continue
        width, count = widths.most_common(1)[0]
        if names is not None:
            fits = len(names) > 1 and width in (len(names), len(names) + 1)
        else:
            fits = len(rows[0].fields) > 1 or 2 * count >= len(rows)
        if fits:
            scores[syntax] = (count / len(rows), len(rows[0].fields) > 1)
    best = [syntax for syntax, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        choices = " or ".join(repr(syntax.delimiter) for syntax in best)
        raise text.error(
            piece, 0, f"its fields could be separated by {choices}; say which with `field_delim`"
        )
    return best[0] if best else Syntax(",")


def _named_width(rows: list[_Row], width: int) -> int:
    """The width less the columns at the right that are empty in every row."""
    while width > 1 and not any(len(row.fields) >= width and row.fields[width - 1].strip() for row in rows):
        width -= 1
    return width


def _is_header(row: _Row, needed: int) -> bool:
    # pandas leaves its index column, the first, unnamed.
    return len(row.fields) >= needed and all(field.strip() for field in row.fields[1:needed])


def _find_header(text: TextFile, piece: Piece, rows: list[_Row]) -> int:
    """Passes over a title only where nothing else could be meant."""
    width = _usual_width(rows)
    table = [row for row in rows if len(row.fields) == width]
    needed = _named_width(table, width)
    if rows[0].problem is None and (_is_header(rows[0], needed) or len(rows) == 1):
        return 0
    if rows[0].problem is None and len(rows[0].fields) < width and len(table) < 2:
        return 0
    number = next((number for number, row in enumerate(rows) if row.filled >= needed), 0)
    header, above = rows[number], rows[:number]
    if above and len(rows) > number + 1:
        names = [field.strip() for field in header.fields[:needed]]
        is_words = len(set(names)) == needed and not any(
            re.fullmatch(rb"[-+.,:/\d ]*", each) for each in names
        )
        set_apart = header.line > above[-1].next_line
        is_regular = all(len(row.fields) == width for row in rows[number:])
        is_title = needed > 2 and is_regular and all(row.filled == 1 for row in above)
        if is_words and (is_title or (set_apart and all(row.filled <= 2 for row in above))):
            message = "%s: took line %d as the header, and what is above it as a title"
            logging.getLogger("mdpipe").warning(message, text.file.path, text.line_number(piece, header.line))
            return number
    if rows[0].problem is not None:
        raise text.error(piece, rows[0].line, rows[0].problem)
    hint = f"skip_rows={text.line_number(piece, header.line) - 1}" if above else "`skip_rows`"
    raise text.error(
        piece,
        rows[0].line,
        f"it names {rows[0].filled} of the {needed} columns below it. If it is a title, pass {hint}; "
        "otherwise name every column, or check `field_delim` and the quoting",
    )


def _header_names(text: TextFile, piece: Piece, header: _Row) -> tuple[str, ...]:
    try:
        names = [field.decode().strip() for field in header.fields]
    except UnicodeDecodeError as error:
        raise text.error(piece, header.line, error) from None
    while len(names) > 1 and not names[-1]:
        names.pop()
    names = [name or f"column_{number}" for number, name in enumerate(names)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        advice = "rename one, or pass `column_names` and `skip_rows`"
        raise text.error(piece, header.line, f"the header has the column {twice[0]!r} twice; {advice}")
    return tuple(names)


def read_layout(text: TextFile, delimiter: str | None, names: Sequence[str] | None, skip_rows: int) -> Layout:
    """Also moves the file's start to its first row of data."""
    text.skip_lines(skip_rows)
    piece = text.head()
    if told := re.match(rb'"?sep=([\t -~])"?\n', piece.data):  # Excel's way to name the delimiter.
        delimiter = delimiter or told[1].decode()
        text.skip_lines(1)
        piece = text.head()
    syntax = _syntax(delimiter, piece, names is None) if delimiter else _guess_syntax(text, piece, names)
    rows = _sample(syntax, piece)
    if names is None:
        if not rows:
            raise ValueError(f"{text.file.path} has no header: it holds only blank or skipped lines")
        number = _find_header(text, piece, rows)
        names = _header_names(text, piece, rows[number])
        text.skip_lines(rows[number].next_line)
        rows = rows[number + 1 :]
    width = _usual_width(rows)
    table = [row for row in rows if len(row.fields) == width]
    has_trailing = width > len(names) >= _named_width(table, width)
    return Layout(syntax, tuple(names), width if has_trailing else len(names))
