"""The sources that read text: CSV, plain lines and JSON Lines."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._readers.csv import CsvReader
from mdpipe._readers.files import DataFile, Path, StorageOptions, find_files, path_of
from mdpipe._readers.lines import COMPRESSED_SUFFIXES
from mdpipe._readers.text import JsonlReader, TextReader
from mdpipe._util.checks import check_bool, check_int
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import check_columns, check_encoding
from mdpipe.sources._base import Shuffle, SplitSource

_COLUMN_TYPES = {kind.__name__: kind for kind in (np.int32, np.int64, np.uint64, np.float32, np.float64)}


def _find(dataset_files: Any, storage_options: StorageOptions, *suffixes: str) -> list[DataFile]:
    return find_files(dataset_files, suffixes, COMPRESSED_SUFFIXES, storage_options)


def _check_delimiter(delimiter: Any) -> str | None:
    if delimiter is None:
        return None
    if not isinstance(delimiter, str):
        raise TypeError(f"field_delim must be one character, not {delimiter!r}")
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise ValueError(
            f"field_delim must be one ASCII character, and no quote or line end, not {delimiter!r}"
        )
    return delimiter


def _type_as_name(default: Any) -> Any:
    """A NumPy number type or dtype as its name, which JSON can hold. Anything else as it is."""
    kind = default.type if isinstance(default, np.dtype) else default
    return kind.__name__ if isinstance(kind, type) and kind in _COLUMN_TYPES.values() else default


def _kind_of(default: Any) -> type:
    if isinstance(name := _type_as_name(default), str) and name in _COLUMN_TYPES:
        return _COLUMN_TYPES[name]
    for base, kind in ((str, str), (numbers.Integral, int), (numbers.Real, float)):
        if isinstance(default, base) and not isinstance(default, bool):
            return kind
    types = ", ".join(f"np.{each}" for each in _COLUMN_TYPES)
    raise TypeError(f"column_defaults must hold ints, floats, strings or the types {types}, not {default!r}")


class CSVDataset(SplitSource):
    """Rows of CSV files: a path, a glob, a folder, or a list of those.

    With no `field_delim`, each file's is found among comma, semicolon and tab. Columns are strings,
    unless an int or a float at their place in `column_defaults` makes them int32 or float32, or one of the
    types `np.int64`, `np.uint64` and `np.float64` makes them that. With `column_names` the first line is
    data. `skip_rows` passes over lines at the top of each file. `encoding` is for files that are not Unicode.

    `quoting=False` reads quotes as ordinary text, and True as CSV's quoting. By default, files with commas
    or semicolons are quoted, and others are too unless their first rows show that they are not.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        field_delim: str | None = None,
        column_defaults: Sequence[int | float | str | type | np.dtype[Any]] | None = None,
        column_names: Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: DatasetCache | None = None,
        *,
        skip_rows: int = 0,
        encoding: str | None = None,
        quoting: bool | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = cache
        if not isinstance(column_defaults, list | tuple | None):
            raise TypeError(f"column_defaults must be a list with a value a column, not {column_defaults!r}")
        reader = CsvReader(
            _find(dataset_files, storage_options, ".csv", ".tsv"),
            _check_delimiter(field_delim),
            [_kind_of(default) for default in column_defaults or ()],
            check_columns("column_names", column_names),
            check_int("skip_rows", skip_rows),
            check_encoding(encoding),
            None if quoting is None else check_bool("quoting", quoting),
        )
        super().__init__(reader, "CsvOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id)

    def _arguments(self) -> dict[str, Any]:
        given = super()._arguments()
        if given.get("column_defaults"):
            given["column_defaults"] = [_type_as_name(each) for each in given["column_defaults"]]
        return given


class TextFileDataset(SplitSource):
    """The lines of text files, without the empty ones, in the column `text`.

    `dataset_files` is a path, a glob, a folder, or a list of those. `encoding` is for files that are
    not Unicode.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: DatasetCache | None = None,
        *,
        encoding: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = cache
        reader = TextReader(_find(dataset_files, storage_options, ".txt"), check_encoding(encoding))
        super().__init__(
            reader, "TextFileOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id
        )


class JsonlDataset(SplitSource):
    """Files with one JSON object a line: a path, a glob, a folder, or a list of those.

    `columns` chooses fields; the default is those of the first rows. A field that a row lacks is None.
    `encoding` is for files that are not Unicode.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        columns: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        *,
        encoding: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        files = _find(dataset_files, storage_options, ".jsonl", ".ndjson", ".json")
        given = dataset_files if isinstance(dataset_files, list | tuple) else [dataset_files]
        named = {path_of(each) for each in given}
        reader = JsonlReader(files, check_columns("columns", columns), check_encoding(encoding), named)
        super().__init__(reader, "JsonlOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id)
