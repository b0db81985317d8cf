"""Which tar shards a user means: brace patterns, and the lists of shards that wids writes."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import Counter
from typing import Any, NamedTuple

from mdpipe._readers.files import DataFile, StorageOptions, find_files
from mdpipe._readers.index import beside
from mdpipe._readers.samples import name_of

SUFFIXES, PACKINGS = (".tar", ".tgz"), ("", ".gz", ".bz2", ".xz", ".zst")
MAX_SHARDS = 10**6
_MAX_LIST_BYTES = 2**28
_USUAL_LIST = "shardindex.json"
# Only after a shard's name, since IPv6 addresses and fsspec's chained URLs hold "::" too.
_SEPARATOR = re.compile(r"(\}|\.tgz|\.tar(?:\.\w+)?)::")


class _Listed(NamedTuple):
    url: str
    rows: int
    size: int | None


def _variable(match: re.Match[str]) -> str:
    if (value := os.environ.get(f"WDS_{match[1]}")) is None:
        raise ValueError(f"dataset_files holds {match[0]}, but the variable WDS_{match[1]} is not set")
    return value


def _expanded(item: Any) -> list[Any]:
    from braceexpand import braceexpand

    if not isinstance(item, str | os.PathLike) or os.path.lexists(item):
        return [item]
    names: list[str] = []
    text = re.sub(r"\$\{(\w+)\}", _variable, os.fsdecode(item))
    for pattern in _SEPARATOR.sub("\\1\0", text).split("\0"):
        if pattern.startswith("pipe:"):
            raise ValueError(
                "no shell is run for a `pipe:` URL; give the URL itself, such as s3://bucket/a.tar"
            )
        try:
            names += itertools.islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1)
        except ValueError:  # Its message quotes the URL, secrets and all.
            raise ValueError("the braces in dataset_files do not pair up") from None
        if len(names) > MAX_SHARDS:
            raise ValueError(f"dataset_files names over {MAX_SHARDS:,} shards")
    return names


def _parsed(data: bytes, folder: str) -> list[_Listed]:
    """Raises ValueError, KeyError or TypeError at anything but a list of wids."""
    document = json.loads(data)
    if not isinstance(document, dict) or document.get("wids_version") != 1:
        raise ValueError('it has no "wids_version" of 1')
    if document.get("datasets"):
        raise ValueError('its "datasets" name other lists; give the shards of each instead')

    def under(base: str, url: str) -> str:
        if "://" in url or url.startswith("pipe:"):
            return url
        host = match[0] if (match := re.match(r"\w+://[^/]*", base)) else ""
        return host + os.path.normpath(os.path.join(base[len(host) :] or "/", url))

    base = under(folder, document["base"]) if document.get("base") else folder
    shards = [
        _Listed(under(base, each["url"]), each["nsamples"], each.get("filesize"))
        for each in document["shardlist"]
    ]
    if not shards or not all(type(shard.rows) is int and 0 <= shard.rows < 2**36 for shard in shards):
        raise ValueError('it must give each shard\'s "nsamples"')
    return shards


_NOT_A_LIST = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def _counts(files: list[DataFile], listed: list[_Listed], needs_sizes: bool) -> list[int] | None:
    """None unless the list describes every one of these files as it is now."""
    names = [shard.url.partition("?")[0].rpartition("/")[2] for shard in listed]
    repeats = Counter(names)
    shards = {name: shard for name, shard in zip(names, listed) if repeats[name] == 1}
    shards |= {shard.url if "://" in shard.url else os.path.abspath(shard.url): shard for shard in listed}
    counts = []
    for file in files:
        shard = shards.get(file.path) or shards.get(name_of(file))
        if shard is None or (shard.size != file.size and (needs_sizes or shard.size is not None)):
            return None
        counts.append(shard.rows)
    return counts


def find_shards(given: Any, options: StorageOptions) -> tuple[list[DataFile], list[int] | None]:
    """The shards, sorted by path, and their numbers of samples if a list of wids states them."""

    def find(items: Any) -> list[DataFile]:
        return find_files([name for item in items for name in _expanded(item)], SUFFIXES, PACKINGS, options)

    files = find(given if isinstance(given, list | tuple) else [given])
    first = files[0]
    folder = first.path[: first.path.rindex("/" + name_of(first)) + 1]
    if len(files) == 1 and name_of(first).lower().endswith(".json"):
        try:
            listed = _parsed(first.read(0, _MAX_LIST_BYTES), folder)
        except _NOT_A_LIST as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{first.path} is not a wids list of shards: {cause}") from None
        files = find([shard.url for shard in listed])
        return files, _counts(files, listed, needs_sizes=False)
    try:
        listed = _parsed(beside(first, _USUAL_LIST) or b"", folder)
    except (*_NOT_A_LIST, OSError):  # Nobody asked for this file.
        return files, None
    return files, _counts(files, listed, needs_sizes=True)
