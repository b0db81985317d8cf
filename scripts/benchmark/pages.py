"""Rewriting the generated sections of a Markdown page."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines) if rows else ""


def around(page: Path, section: str) -> tuple[str, str]:
    """The page up to and with the section's first marker, and from its last on. A missing page is empty."""
    begin, end = f"<!-- {section}: begin -->", f"<!-- {section}: end -->"
    before, _, rest = (page.read_text("utf-8") if page.exists() else f"{begin}{end}\n").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"{page} must hold {begin} and then {end}")
    return before + begin, end + after


def rewrite(page: Path, section: str, text: str) -> None:
    before, after = around(page, section)
    write_atomically(page, f"{before}\n{text.rstrip()}\n{after}")
    print(f"Wrote {page}", flush=True)
