"""Versioned JSON files whose entries are replaced one at a time."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .pages import write_atomically

VERSION = 1


def load(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_text())
    except ValueError as error:
        raise SystemExit(f"{path} is damaged ({error}); move it away to start afresh") from None
    if not isinstance(saved, dict) or saved.get("version") != VERSION:
        raise SystemExit(f"{path} is not a benchmark file of version {VERSION}; move it away to start afresh")
    return dict(saved["entries"])


def merge(path: Path, entries: dict[str, Any]) -> None:
    content = {"version": VERSION, "entries": {**load(path), **entries}}
    write_atomically(path, json.dumps(content, indent=1) + "\n")
