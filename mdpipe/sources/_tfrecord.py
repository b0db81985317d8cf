"""The source that reads TFRecord files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from mdpipe._readers.files import Path, StorageOptions, find_files
from mdpipe._readers.tfrecord import TFRecordReader
from mdpipe._util.checks import check_bool, check_choice
from mdpipe.dataset._cache import DatasetCache
from mdpipe.sources._arguments import check_columns
from mdpipe.sources._base import Shuffle, SplitSource
from mdpipe.sources._schema import Schema

SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec")


class TFRecordDataset(SplitSource):
    """tf.Example records in TFRecord files: a path or URL, a glob, a folder, or a list of those.

    Without a `schema`, the columns are the first record's features in sorted order, each a vector of int64,
    float32 or, for bytes, uint8. A `Schema`, or its file, gives other types and shapes, and its `numRows`
    stands for `num_samples`. A record that fails its CRC is a bad row.

    Shards have the same number of rows, whatever `shard_equal_rows` says. `compression_type` is "GZIP" or
    "ZLIB"; by default the first file shows it.
    """

    def __init__(
        self,
        dataset_files: Path | Sequence[Path],
        schema: Schema | Path | None = None,
        columns_list: Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | Shuffle = Shuffle.GLOBAL,
        num_shards: int | None = None,
        shard_id: int | None = None,
        shard_equal_rows: bool = False,
        cache: DatasetCache | None = None,
        compression_type: str | None = None,
        *,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache = cache
        check_bool("shard_equal_rows", False if shard_equal_rows is None else shard_equal_rows)
        if compression_type is not None:
            check_choice("compression_type", compression_type, ("", "GZIP", "ZLIB"))
        names = None if columns_list == [] else check_columns("columns_list", columns_list)
        if isinstance(schema, dict):  # as `serialize` writes a Schema
            document, schema = schema, Schema()
            schema.from_json(document)
        elif schema is not None and not isinstance(schema, Schema):
            schema = Schema(schema, storage_options=storage_options)
        found = find_files(dataset_files, SUFFIXES, ("", ".gz"), storage_options)
        files = [file for file in found if not file.path.endswith(".idx")] or found
        features = None if schema is None else schema._features(names)
        reader = TFRecordReader(files, compression_type, features, names)
        if schema is not None and not num_samples:
            num_samples = Schema.get_num_rows(schema)
        super().__init__(
            reader, "TFRecordOp", num_samples, num_parallel_workers, shuffle, num_shards, shard_id
        )

    def _arguments(self) -> dict[str, Any]:
        given = super()._arguments()
        schema = given.get("schema")
        return given | {"schema": json.loads(schema.to_json())} if isinstance(schema, Schema) else given
