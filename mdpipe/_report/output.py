"""A profile's three files."""

from __future__ import annotations

import errno
import os
import re
import tempfile
from typing import NamedTuple

from mdpipe._report import page, saved, trace
from mdpipe._report.profile import Profile
from mdpipe._util.files import write_atomically


class Paths(NamedTuple):
    page: str
    samples: str
    trace: str


def paths_for(output_path: str | os.PathLike[str], rank: int | None = None) -> Paths:
    if not isinstance(output_path, str | os.PathLike):
        raise TypeError(f"output_path must be a path, not {output_path!r}")
    given = os.fsdecode(output_path)
    if not given:
        raise ValueError("output_path must not be empty")
    path = os.path.abspath(os.path.expanduser(given))
    named = re.fullmatch(r"(?is)(.*?)(\.html?|(?:\.samples)?\.json)", path)
    if not named or given.endswith(os.sep) or os.path.isdir(path):
        stem, ending = os.path.join(path, "profile"), ".html"
    else:
        stem, ending = named.groups()
    stem += "" if rank is None else f"_rank{rank}"
    # Beside "run.html" the samples are not "run.json", which is likely to be something else of the user's.
    paths = Paths(f"{stem}.html", f"{stem}.samples.json", f"{stem}.trace.json")
    return paths._replace(**{"samples" if ending.lower().endswith("json") else "page": stem + ending})


def prepare(paths: Paths) -> None:
    """Fail now, and not after hours of training, if the files cannot be written."""
    folder = os.path.dirname(paths.page)
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot write a profile in this folder ({error.strerror})", folder
        ) from None
    for path in filter(os.path.isdir, paths):
        raise IsADirectoryError(errno.EISDIR, "Cannot write a profile over a folder", path)


def write_samples(profile: Profile, path: str) -> None:
    write_atomically(path, saved.render(profile))


def write_views(profile: Profile, page_path: str, trace_path: str) -> None:
    write_atomically(page_path, page.render(profile))
    write_atomically(trace_path, trace.render(profile))
