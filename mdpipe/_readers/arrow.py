"""Parquet files, Arrow IPC files and Arrow tables. pyarrow is imported only when one is used."""

from __future__ import annotations

import contextlib
import importlib
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from mdpipe._readers import splits
from mdpipe._readers.contract import SplitReader
from mdpipe._readers.files import DataFile, RemoteError, digest, for_each
from mdpipe._readers.splits import FileSplits, ScannedSplits
from mdpipe._shm.columns import Values

_PIECE_ROWS = 2**14
_MAP_BATCH_BYTES = 2**26
_SMALL_GROUP_BYTES, _OPEN_GROUP_BYTES = 2**21, 2**22
_MOST_FOOTERS, _FOOTERS_BYTES = 256, 2**22
_END_BYTES = 2**16  # what pyarrow reads first of a footer


def _choose(where: str, names: list[str], columns: Sequence[str] | None) -> tuple[str, ...]:
    chosen = tuple(names if columns is None else columns)
    if not chosen:
        raise ValueError(f"{where} has no columns")
    for name in chosen:
        if name not in names:
            raise ValueError(f"{where} has no column {name!r}; it has {names}")
        if names.count(name) > 1:
            raise ValueError(f"{where} has the column {name!r} twice")
    return chosen


def _rows_in(size: int, rows: int, total_bytes: int) -> int:
    return max(1, size * rows // max(total_bytes, 1))


def _nbytes(table: Any) -> int:
    try:
        return int(table.nbytes)
    except TypeError:  # older releases of pyarrow cannot measure the view types
        return int(table.get_total_buffer_size())


def _pieces(batches: Iterable[Any], columns: Sequence[str], skip: int) -> Iterator[list[Values]]:
    from mdpipe._readers.arrow_values import to_values
    from mdpipe._readers.saved import restored

    for batch in batches:
        fields = [batch.schema.field(name) for name in columns]
        step = min(_PIECE_ROWS, _rows_in(splits.PIECE_BYTES, len(batch), _nbytes(batch)))
        for start in range(skip, len(batch), step):
            yield [restored(each, to_values(batch.column(each.name).slice(start, step))) for each in fields]
        skip = max(0, skip - len(batch))


def _load(*modules: str) -> None:
    for name in ("mdpipe._readers.arrow_values", "mdpipe._readers.saved", "pyarrow.compute", *modules):
        importlib.import_module(name)


def _source(file: DataFile, spans: Iterable[tuple[int, int]] | None) -> Any:
    """Of a remote file, the `spans` that will be read are fetched together. None: all, front to back."""
    import pyarrow as pa

    if not file.remote:
        return pa.OSFile(file.path)
    from mdpipe._readers.remote.stream import Spans

    return pa.PythonFile(file.open(file.size) if spans is None else Spans(file.read, file.size, spans), "r")


def _footer(file: DataFile) -> tuple[int, int]:
    return file.size - _END_BYTES, file.size


class _ArrowFiles(FileSplits):
    _format: str

    def __init__(self, files: list[DataFile], columns: Sequence[str] | None) -> None:
        def inspect(file: DataFile) -> tuple[list[str], int]:
            with self._explained(file):
                return self._inspect(file)

        counts: list[int] = []
        for file, (names, count) in zip(files, for_each(inspect, files, files)):
            chosen = _choose(file.path, names, columns)
            if not counts:
                self.columns = chosen
            elif set(chosen) != set(self.columns):
                first = f"{files[0].path} has {list(self.columns)}"
                raise ValueError(f"{file.path} has the columns {names}, but {first}; choose with `columns`")
            counts.append(count)
        super().__init__(files, counts)

    @abstractmethod
    def _inspect(self, file: DataFile) -> tuple[list[str], int]:
        """A file's column names, and its number of splits."""

    @abstractmethod
    def _read(self, file: DataFile, split: int, skip: int) -> Iterator[list[Values]]: ...

    @contextlib.contextmanager
    def _explained(self, file: DataFile) -> Iterator[None]:
        import pyarrow as pa

        file.check()
        try:
            yield
        except RemoteError:
            raise
        except pa.ArrowNotImplementedError as error:
            raise ValueError(
                f"{file.path} uses a feature that pyarrow {pa.__version__} lacks: {error}; "
                "upgrade it, or leave that column out of `columns`"
            ) from error
        except (pa.ArrowException, OSError, UnicodeError) as error:
            file.check()
            raise ValueError(f"{file.path} is truncated, damaged or not {self._format}: {error}") from error

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        number, split = self._place(split)
        file = self._files[number]
        with self._explained(file):
            for piece in self._read(file, split, skip):
                file.check()
                yield piece
                file.check()  # Reading a mapped file that has shrunk would kill the process.
        file.check()


class ParquetReader(_ArrowFiles):
    """A split is a row group."""

    _format = "Parquet"
    reads_in_threads = True

    def __init__(self, files: list[DataFile], columns: Sequence[str] | None) -> None:
        self._inspected: dict[str, list[tuple[int, int]]] = {}
        self._footers: dict[str, tuple[Any, bool]] = {}
        super().__init__(files, columns)
        groups = np.array([each for file in files for each in self._inspected[file.path]], np.int64)
        (self._rows, self._sizes), self._inspected = groups.reshape(-1, 2).T.copy(), {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_footers": {}}

    def _inspect(self, file: DataFile) -> tuple[list[str], int]:
        from pyarrow import parquet

        with _source(file, [_footer(file)]) as source:
            opened = parquet.ParquetFile(source)
        groups = map(opened.metadata.row_group, range(opened.num_row_groups))
        self._inspected[file.path] = [(group.num_rows, group.total_byte_size) for group in groups]
        return opened.schema_arrow.names, opened.num_row_groups

    def prepare(self) -> None:
        _load("pyarrow.parquet")

    def count(self, split: int) -> int:
        return int(self._rows[split])

    def open_split_bytes(self) -> int:
        return _OPEN_GROUP_BYTES * bool((self._sizes > _SMALL_GROUP_BYTES).any())

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        """A small row group is closed early, since an open one holds several times its size."""
        pieces = super().read(split, skip)
        if self._sizes[split] <= _SMALL_GROUP_BYTES:
            ahead = deque(islice(pieces, _SMALL_GROUP_BYTES // splits.PIECE_BYTES + 1))
            while ahead:
                yield ahead.popleft()
        yield from pieces

    def _footer_of(self, file: DataFile) -> tuple[Any, bool]:
        """The file's metadata, and whether a chosen column is INT96. A shuffle has many files open."""
        from pyarrow import parquet

        if (footer := self._footers.get(file.path)) is None:
            with _source(file, [_footer(file)]) as source:
                metadata = parquet.read_metadata(source)
            leaves = map(metadata.schema.column, range(metadata.num_columns))
            int96 = [f"{leaf.path}." for leaf in leaves if leaf.physical_type == "INT96"]
            needed = any(path.startswith(f"{name}.") for path in int96 for name in self.columns)
            if len(self._footers) >= min(_MOST_FOOTERS, _FOOTERS_BYTES / (metadata.serialized_size + 1)):
                self._footers = {}
            footer = self._footers[file.path] = metadata, needed
        return footer

    def _read(self, file: DataFile, split: int, skip: int) -> Iterator[list[Values]]:
        from mdpipe._readers.arrow_values import without_wrapping

        metadata, has_int96 = self._footer_of(file)
        with _source(file, self._chunks(metadata.row_group(split))) as source:
            pieces = _pieces(self._batches(source, metadata, split, "ns"), self.columns, skip)
            if not has_int96:
                yield from pieces
                return
            coarse = _pieces(self._batches(source, metadata, split, "us"), self.columns, skip)
            for pair in zip(pieces, coarse, strict=True):
                yield list(map(without_wrapping, *pair))

    def _chunks(self, group: Any) -> Iterator[tuple[int, int]]:
        """Where the chosen columns of a row group lie."""
        chosen = tuple(f"{name}." for name in self.columns)
        for chunk in map(group.column, range(group.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(chosen):
                start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
                yield start, start + chunk.total_compressed_size

    def _batches(self, source: Any, metadata: Any, split: int, int96_unit: str) -> Iterator[Any]:
        from pyarrow import parquet

        # With a buffer size, pages are read as they are needed, not a whole column at once.
        opened = parquet.ParquetFile(
            source,
            metadata=metadata,
            buffer_size=2**18,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )
        group = metadata.row_group(split)
        # The stored size misses what dictionaries expand to, hence the low cap.
        rows = min(4096, _rows_in(splits.PIECE_BYTES, group.num_rows, group.total_byte_size))
        seen = 0
        for batch in opened.iter_batches(rows, [split], list(self.columns), use_threads=False):
            seen += len(batch)
            yield batch
        if seen != group.num_rows:
            raise OSError(f"row group {split} has {seen} of its {group.num_rows} rows")


class IpcReader(_ArrowFiles, ScannedSplits):
    """A split is a run of record batches in the file format, or a whole file in the stream format."""

    _format = "Arrow IPC"

    def __init__(self, files: list[DataFile], columns: Sequence[str] | None) -> None:
        self._batches_a_split: dict[str, tuple[int, int]] = {}  # and in the whole file
        super().__init__(files, columns)

    def prepare(self) -> None:
        _load()

    @staticmethod
    def _open(source: Any) -> Any:
        import pyarrow as pa

        opener = pa.ipc.open_file if source.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
        source.seek(0)
        return opener(source, options=pa.ipc.IpcReadOptions(use_threads=False))

    def _inspect(self, file: DataFile) -> tuple[list[str], int]:
        with _source(file, [(0, _END_BYTES), _footer(file)]) as source:
            opened = self._open(source)
            if not hasattr(opened, "num_record_batches"):
                return opened.schema.names, 1
            step = _rows_in(splits.SPLIT_BYTES, opened.num_record_batches, file.size)
            self._batches_a_split[file.path] = step, opened.num_record_batches
            return opened.schema.names, -(-opened.num_record_batches // step)

    def _count_split(self, number: int, split: int) -> int:
        with self._explained(self._files[number]):
            return sum(map(len, self._unchecked(self._files[number], split)))

    def _unchecked(self, file: DataFile, split: int) -> Iterator[Any]:
        import pyarrow as pa

        step, total = self._batches_a_split.get(file.path, (None, 0))
        # pyarrow does not say where a batch lies, so the guess is that all are of one size.
        guess = step and (file.size * split * step // total, file.size * (split + 1) * step // total)
        spans = [(0, 8), (guess[0] - _END_BYTES, guess[1] + _END_BYTES), _footer(file)] if guess else None
        with contextlib.ExitStack() as stack:
            opened = self._open(stack.enter_context(_source(file, spans)))
            if step is None:
                yield from opened
                return
            if file.size > _MAP_BATCH_BYTES * total and not file.remote:  # Too large to read a batch whole.
                opened = self._open(stack.enter_context(pa.memory_map(file.path)))
            for number in range(split * step, min((split + 1) * step, opened.num_record_batches)):
                yield opened.get_batch(number)

    def _read(self, file: DataFile, split: int, skip: int) -> Iterator[list[Values]]:
        return _pieces(self._batches(file, split), self.columns, skip)

    def _batches(self, file: DataFile, split: int) -> Iterator[Any]:
        for batch in self._unchecked(file, split):
            batch = batch.select(list(self.columns))
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones.
            yield batch


class TableReader(SplitReader):
    """A split is a range of rows."""

    def __init__(self, table: Any, columns: Sequence[str] | None) -> None:
        self.columns = _choose("the table", table.column_names, columns)
        self._table = table.select(list(self.columns))
        self._step = _rows_in(splits.SPLIT_BYTES, len(table), _nbytes(self._table))
        self.num_splits = -(-len(table) // self._step)

    def fingerprint(self) -> str:
        rows = len(self._table)
        sample = [
            self._table.slice(row, 1).to_string(preview_cols=64) for row in range(0, rows, 1 + rows // 64)
        ]
        return digest(self.columns, rows, self._step, sample)

    def prepare(self) -> None:
        _load()

    def count(self, split: int) -> int:
        return min(self._step, len(self._table) - split * self._step)

    def read(self, split: int, skip: int) -> Iterator[list[Values]]:
        return _pieces(self._table.slice(split * self._step, self._step).to_batches(), self.columns, skip)
