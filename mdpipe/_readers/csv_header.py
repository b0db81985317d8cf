"""Working out a CSV file's delimiter, quoting, header and width from its first rows."""

from __future__ import annotations

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mdpipe._readers.csv_quoting import ALWAYS_QUOTED, observed_quoting
from mdpipe._readers.csv_syntax import Syntax
from mdpipe._readers.lines import Piece, TextFile

_SAMPLE_ROWS = 100
_DELIMITERS = ",;\t"
_NUMBER = re.compile(rb"\s*[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?\s*")

_log = logging.getLogger("mdpipe")


@dataclass(frozen=True)
class Options:
    """The user's arguments. One that is None is worked out from the file."""

    delimiter: str | None
    names: Sequence[str] | None
    skip_rows: int
    quoting: bool | None


@dataclass(frozen=True)
class CsvLayout:
    syntax: Syntax
    names: tuple[str, ...]
    width: int
    """Fields in a row. Those past the names come from trailing delimiters, and must be empty."""
    quoting_assumed: bool
    """Whether quotes are taken as syntax only because nothing in the first rows showed otherwise."""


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


def _syntax(delimiter: str, piece: Piece, options: Options) -> tuple[Syntax, bool]:
    """The syntax that the rows in `piece` show, and whether its quoting is only assumed."""
    # A header with a space after each delimiter shows that such spaces are not data.
    first, *rest = piece.data.lstrip(b"\n").partition(b"\n")[0].split(delimiter.encode())
    spaced = options.names is None and bool(first and rest) and all(re.match(rb" \S", name) for name in rest)
    quoting = options.quoting
    if quoting is None:
        quoting = delimiter in ALWAYS_QUOTED or observed_quoting(Syntax(delimiter, spaced), piece.data)
    return Syntax(delimiter, spaced, quoting is not False), quoting is None


def _is_table_under_title(rows: list[_Row]) -> bool:
    """Whether the rows below a one-cell first row are a table, and not values that hold a delimiter."""
    if (header := _header_under_title(rows)) is not None:
        is_prose = all(field.startswith(b" ") for row in rows[header:] for field in row.fields[1:])
        return not is_prose or rows[header].line > rows[header - 1].next_line
    table = [row for row in rows if len(row.fields) > 1]
    has_number = [any(map(_NUMBER.fullmatch, row.fields)) for row in table]
    return len(table) > 1 and not has_number[0] and all(has_number[1:])


def _guess_delimiter(text: TextFile, piece: Piece, options: Options) -> str:
    """The delimiter under which most rows have one number of fields, above one.

    A file with one column has no such delimiter, and gets the one that its name suggests.
    """
    names = options.names
    default = "\t" if ".tsv" in os.path.basename(text.file.path).lower() else ","
    scores, samples = {}, {}
    for delimiter in _DELIMITERS:
        syntax, _ = _syntax(delimiter, piece, options)
        rows = samples[delimiter] = _sample(syntax, piece) if delimiter.encode() in piece.data else []
        widths = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
        if not widths:
            continue
        width, count = widths.most_common(1)[0]
        if names is not None:
            fits = len(names) > 1 and width in (len(names), len(names) + 1)
        else:
            fits = len(rows[0].fields) > 1 or 2 * count >= len(rows)
        if fits:
            scores[delimiter] = (count / len(rows), len(rows[0].fields) > 1)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if not best:
        return default
    if names is None and all(len(row.fields) <= 1 for row in samples[default]):
        rows = samples[best[0]]
        if len(rows[0].fields) == 1 and not _is_table_under_title(rows):
            message = (
                "%s: read as one column, since its first line has no %r. "
                "If that line is a title, pass `skip_rows`; if not, field_delim=%r ends this warning"
            )
            _log.warning(message, text.file.path, best[0], default)
            return default
    if len(best) > 1:
        choices = " or ".join(map(repr, best))
        raise text.error(
            piece, 0, f"its fields could be separated by {choices}; say which with `field_delim`"
        )
    return best[0]


def _named_width(rows: list[_Row], width: int) -> int:
    """The width without the columns at the right that are empty in every row."""
    while width > 1 and not any(len(row.fields) >= width and row.fields[width - 1].strip() for row in rows):
        width -= 1
    return width


def _is_header(row: _Row, needed: int) -> bool:
    # pandas leaves its index column, the first, unnamed.
    return len(row.fields) >= needed and all(field.strip() for field in row.fields[1:needed])


def _first_full_row(rows: list[_Row]) -> tuple[int, int]:
    """The index of the first row that fills the table's columns, and the number of those columns."""
    width = _usual_width(rows)
    needed = _named_width([row for row in rows if len(row.fields) == width], width)
    return next((number for number, row in enumerate(rows) if row.filled >= needed), 0), needed


def _header_under_title(rows: list[_Row]) -> int | None:
    """The header's index, if the rows above it are clearly a title."""
    number, needed = _first_full_row(rows)
    header, above = rows[number], rows[:number]
    if not above or len(rows) == number + 1:
        return None
    names = [field.strip() for field in header.fields[:needed]]
    is_words = len(set(names)) == needed and not any(re.fullmatch(rb"[-+.,:/\d ]*", each) for each in names)
    set_apart = header.line > above[-1].next_line and all(row.filled <= 2 for row in above)
    width = _usual_width(rows)
    is_regular = all(len(row.fields) == width for row in rows[number:])
    is_title = needed > 2 and is_regular and all(row.filled == 1 for row in above)
    return number if is_words and (is_title or set_apart) else None


def _find_header(text: TextFile, piece: Piece, rows: list[_Row]) -> int:
    """The header's index in `rows`. Refuses a first row that is clearly neither a header nor a title."""
    width = _usual_width(rows)
    full, needed = _first_full_row(rows)
    if rows[0].problem is None and (_is_header(rows[0], needed) or len(rows) == 1):
        return 0
    usual_rows = sum(len(row.fields) == width for row in rows)
    if rows[0].problem is None and len(rows[0].fields) < width and usual_rows < 2:
        return 0
    if (number := _header_under_title(rows)) is not None:
        message = (
            "%s: took line %d as the header, and what is above it as a title. "
            "If the file has only one column, pass a `field_delim` that it does not use"
        )
        _log.warning(message, text.file.path, text.line_number(piece, rows[number].line))
        return number
    if rows[0].problem is not None:
        raise text.error(piece, rows[0].line, rows[0].problem)
    hint = f"skip_rows={text.line_number(piece, rows[full].line) - 1}" if full else "`skip_rows`"
    raise text.error(
        piece,
        rows[0].line,
        f"it names {rows[0].filled} of the {needed} columns below it. If it is a title, pass {hint}; "
        "if it is data, pass `column_names`; "
        "otherwise name every column, or check `field_delim` and `quoting`",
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
        advice = "rename one, or pass `column_names`, with `skip_rows` unless this line is data"
        raise text.error(piece, header.line, f"the header has the column {twice[0]!r} twice; {advice}")
    return tuple(names)


def _warn_if_data(text: TextFile, piece: Piece, header: _Row, rows: list[_Row]) -> None:
    """A header is probably a row of data if it has numbers above most columns of numbers."""
    columns = zip(*(row.fields for row in rows or [header] if len(row.fields) >= len(header.fields)))
    above_numbers = [
        name
        for name, column in zip(header.fields, columns)
        if 2 * sum(1 for field in column if _NUMBER.fullmatch(field)) > len(column)
    ]
    if above_numbers and 2 * sum(1 for name in above_numbers if _NUMBER.fullmatch(name)) > len(above_numbers):
        message = (
            "%s: line %d was taken as the header, but it holds numbers, like the rows below it. "
            "If the file has no header, pass `column_names`, or that row is lost"
        )
        _log.warning(message, text.file.path, text.line_number(piece, header.line))


def read_layout(text: TextFile, options: Options, quoting_bytes: int) -> CsvLayout | None:
    """Find a file's layout, and move its start to the first row of data. None if too empty for a header.

    Quoting is judged from the first `quoting_bytes`, as the first quote may come late.
    """
    delimiter, names = options.delimiter, options.names
    text.skip_lines(options.skip_rows)
    piece = text.head()
    if told := re.match(rb'"?sep=([\t -~])"?\n', piece.data):  # Excel's way to name the delimiter.
        delimiter = delimiter or told[1].decode()
        text.skip_lines(1)
        piece = text.head()
    delimiter = delimiter or _guess_delimiter(text, piece, options)
    in_doubt = options.quoting is None and delimiter not in ALWAYS_QUOTED
    syntax, quoting_assumed = _syntax(delimiter, text.head(quoting_bytes) if in_doubt else piece, options)
    if in_doubt and not syntax.quoting:
        message = "%s: its quotes do not enclose fields, so they are read as text. `quoting` decides this"
        _log.warning(message, text.file.path)
    rows = _sample(syntax, piece)
    if names is None:
        if piece.data == b'""\n':  # What pandas writes for a table with no columns.
            return None
        if not rows:
            blank = b" \t\r\n" + delimiter.encode()
            if any(each.data.strip(blank) for each in text.pieces(text.start, None)):
                raise ValueError(f"{text.file.path} has no header in its first lines; pass `skip_rows`")
            return None
        number = _find_header(text, piece, rows)
        _warn_if_data(text, piece, rows[number], rows[number + 1 :])
        names = _header_names(text, piece, rows[number])
        text.skip_lines(rows[number].next_line)
        rows = rows[number + 1 :]
    width = _usual_width(rows)
    table = [row for row in rows if len(row.fields) == width]
    has_trailing = width > len(names) >= _named_width(table, width)
    return CsvLayout(syntax, tuple(names), width if has_trailing else len(names), quoting_assumed)
