"""Figures and tables, for people to read."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]


def show_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 2**10:.1f} KiB"


def show_seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def printable(text: str) -> str:
    """With escapes for what would move a terminal's cursor or cannot be encoded."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def markup(text: str) -> str:
    """Any text, as HTML that shows it."""
    return escape(printable(text))


def text_table(rows: Rows) -> str:
    """The first row is the headings, and every column but the first is figures."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def html_table(rows: Rows) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{markup(cell)}</{tag}>' for cell in row)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"
