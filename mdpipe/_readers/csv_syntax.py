"""Where CSV's records and fields begin and end. All input is whole lines that end in a line feed.

A quote opens a field only at the field's start; elsewhere in an unquoted field it is text.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator

QUOTING_ADVICE = "If quotes are ordinary text in this file, pass quoting=False"

_BODY = rb'[^"]*(?:""[^"]*)*'


class Syntax:
    def __init__(self, delimiter: str, spaced: bool = False, quoting: bool = True) -> None:
        """With `spaced`, one space after a delimiter belongs to it. Without `quoting`, quotes are text."""
        self.delimiter, self.spaced, self.quoting = delimiter, spaced, quoting
        self._mark = delimiter.encode()
        mark = re.escape(self._mark)
        at_start = rb'(?<![^%b\n]")' % mark
        opening = rb'"(?:%b|(?<=%b "))' % (at_start, mark) if spaced else b'"' + at_start
        self._quoted = re.compile(opening + _BODY + rb'("?)')
        self._regular = re.compile(rb'[^"]*(?:%b%b"(?=[%b\n])[^"]*)*' % (opening, _BODY, mark))
        self._blank_row = re.compile(rb"\n[ \t%b]+\n" % mark)
        self.blank_bytes = b" \t\r" + self._mark
        self._closed = re.compile(rb'"(%b)" *' % _BODY if delimiter != " " else rb'"(%b)"' % _BODY)

    def has_quotes(self, data: bytes) -> bool:
        return self.quoting and b'"' in data

    def ends_in_quotes(self, data: bytes, begins_in_quotes: bool = False) -> bool:
        if not self.has_quotes(data):
            return begins_in_quotes
        last = deque(self._quoted.finditer(b'"' + data if begins_in_quotes else data), maxlen=1)
        return bool(last) and not last[0][1]

    def has_a_record_a_line(self, data: bytes) -> bool:
        return not self.has_quotes(data) or self._quoted.sub(b"", data).count(b"\n") == data.count(b"\n")

    def is_blank(self, record: bytes) -> bool:
        """Spreadsheets write an empty row as bare delimiters."""
        return not record.strip(self.blank_bytes)

    def is_regular(self, data: bytes) -> bool:
        """Whether any CSV parser finds the same rows and fields here as `records` and `fields` do."""
        if self.spaced or b"\r" in data or self._blank_row.search(b"\n" + data):
            return False
        return not self.has_quotes(data) or self._regular.match(data).end() == len(data)  # type: ignore[union-attr]

    def records(self, data: bytes, begins_in_quotes: bool = False) -> Iterator[tuple[int, bytes]]:
        """Each record, blank ones too, with the number of its first line."""
        first, parts, inside = 0, [], begins_in_quotes
        for number, line in enumerate(data.split(b"\n")[:-1]):
            parts.append(line)
            inside = self.ends_in_quotes(line, inside)
            if not inside:
                yield first, b"\n".join(parts)
                first, parts = number + 1, []
        if parts:
            yield first, b"\n".join(parts)

    def quoted_records(self, data: bytes) -> Iterator[bytes]:
        """The records that have a quoted field, found without looking at the others."""
        start = end = -1
        for match in self._quoted.finditer(data):
            if match.start() > end:
                if end >= 0:
                    yield data[start:end]
                start = data.rfind(b"\n", 0, match.start()) + 1
            end = data.find(b"\n", match.end()) if match[1] else len(data) - 1
        if end >= 0:
            yield data[start:end]

    def fields(self, record: bytes) -> list[bytes]:
        if not self.has_quotes(record) and b"\r" not in record and not self.spaced:
            return record.split(self._mark)
        fields: list[bytes] = []
        place = 0
        while place <= len(record):
            if self.spaced and fields and record.startswith(b" ", place):
                place += 1
            if self.quoting and record.startswith(b'"', place):
                if not self._quoted.match(record, place)[1]:  # type: ignore[index]
                    cause = f"the quote that opens field {len(fields) + 1} is never closed"
                    raise ValueError(f"{cause}. {QUOTING_ADVICE}")
                match = self._closed.match(record, place)
                assert match is not None
                end = match.end()
                if end < len(record) and not record.startswith(self._mark, end):
                    raise ValueError(
                        f"text follows the closing quote of field {len(fields) + 1}; "
                        f'a quote is missing, or one inside the field is not doubled as "". {QUOTING_ADVICE}'
                    )
                fields.append(match[1].replace(b'""', b'"'))
            else:
                end = record.find(self._mark, place)
                end = len(record) if end < 0 else end
                fields.append(record[place:end])
                if b"\r" in fields[-1]:
                    raise ValueError(f"field {len(fields)} has a carriage return outside quotes")
            place = end + 1
        return fields
