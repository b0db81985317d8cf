"""Telling whether the quotes in a TSV file, or one with another rare delimiter, are syntax or text.

Spreadsheets and pandas quote such files as they do CSV. Most text corpora quote nothing, so a sentence that
begins with a quote would swallow the rows below it.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter

from mdpipe._readers.csv_syntax import Syntax

ALWAYS_QUOTED = ",;"
_SAMPLE_BYTES = 2**16
_SAMPLE_RECORDS = 1000


def _line_widths(syntax: Syntax, lines: list[bytes]) -> list[int]:
    """The number of fields in each line that is not blank, if quotes are text."""
    return [line.count(syntax.delimiter.encode()) + 1 for line in lines if not syntax.is_blank(line)]


def joins_whole_rows(syntax: Syntax, record: bytes, width: int) -> bool:
    """Whether a record has several lines, each of which would be a complete row without the quoting."""
    widths = _line_widths(syntax, record.split(b"\n"))
    return width > 1 and len(widths) > 1 and set(widths) == {width}


def _table_width(syntax: Syntax, lines: list[bytes]) -> int:
    """The first record's number of fields or, if that is a title or malformed, that of most lines."""
    with contextlib.suppress(ValueError):
        _, first = next(syntax.records(b"\n".join(lines) + b"\n"))
        if (width := len(syntax.fields(first))) > 1:
            return width
    return Counter(_line_widths(syntax, lines)).most_common(1)[0][0]


def observed_quoting(syntax: Syntax, data: bytes) -> bool | None:
    """Whether the rows in `data` are quoted, or None if they do not show it."""
    if b'"' not in data:
        return None
    lines = [line for line in data[:_SAMPLE_BYTES].split(b"\n") if not syntax.is_blank(line)]
    if not lines:
        return None
    width = _table_width(syntax, lines)
    first = lines[0].split(syntax.delimiter.encode())
    if len(first) > 1 and all(re.fullmatch(rb'"[^"]*"', field) for field in first):
        return True  # Its writer quotes every string.
    broken = needed = optional = 0  # Records that quoting breaks, that need it, and that read either way.
    for record in itertools.islice(syntax.quoted_records(data), _SAMPLE_RECORDS):
        widths = _line_widths(syntax, record.split(b"\n"))
        try:
            fields = syntax.fields(record)
        except ValueError:
            broken += 2 * widths.count(width) > len(widths)
            continue
        has_escapes = b'""' in record and any(b'"' in field for field in fields)
        if joins_whole_rows(syntax, record, width) or (widths == [width] and len(fields) != width):
            broken += not has_escapes
        elif has_escapes or widths != [len(fields)]:
            needed += 1
        else:
            optional += 1
    if optional > broken and all(b'"' in line for line in lines):
        return True
    return needed >= broken if needed or broken else None
