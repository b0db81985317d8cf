"""`python -m mdpipe index`: the index that a source would build, built ahead."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from mdpipe import sources
from mdpipe._readers.index import Index
from mdpipe._util.checks import check_choice

# Each format's source, and what the names of its files hold.
_FORMATS = {
    "tar": ("WebDataset", r"\.tar|\.tgz"),
    "tfrecord": ("TFRecordDataset", r"\.tfrec(ords?)?"),
    "jsonl": ("JsonlDataset", r"\.jsonl|\.ndjson"),
    "csv": ("CSVDataset", r"\.[ct]sv"),
    "text": ("TextFileDataset", r"\.txt"),
    "arrow": ("ArrowDataset", r"\.arrows?|\.feather|\.ipc"),
}


def _format_of(files: Sequence[str]) -> str:
    names = " ".join(file.partition("://")[2].partition("?")[0] or file for file in files).lower()
    last_parts = re.sub(r"\S*/", "", names)
    if re.search(r"\.parquet\b", last_parts):
        raise ValueError("Parquet files state their own counts, and need no index")
    found = [name for name, (_, pattern) in _FORMATS.items() if re.search(rf"({pattern})\b", last_parts)]
    if len(found) != 1:
        raise ValueError(f"the names do not show one format; give --format: {', '.join(_FORMATS)}")
    return found[0]


def build_index(files: Sequence[str], format: str | None, options: str, beside: bool) -> str:
    """Returns a line that says what was done."""
    name = _FORMATS[_format_of(files) if format is None else check_choice("--format", format, _FORMATS)][0]
    try:
        arguments = json.loads(options)
    except ValueError as error:
        raise ValueError(f"--options must be a JSON object: {error}") from None
    try:
        source = getattr(sources, name)(list(files), **arguments, shuffle=False)
    except TypeError as error:
        raise ValueError(f"--options must hold arguments of {name}: {error}") from None
    index: Index = source._reader.index
    index.build(beside)
    rows = sum(map(source._reader.count, range(source._reader.num_splits)))
    where = "beside each file" if beside else f"in {index.folder}"
    return f"{rows:,} rows in {len(index.files):,} files; the index is {where}"
