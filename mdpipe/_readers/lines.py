"""A text file, however it was saved, as pieces of whole UTF-8 lines that end in a line feed."""

from __future__ import annotations

import codecs
import contextlib
import io
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import IO

from mdpipe._readers import splits
from mdpipe._readers.decoding import AsUtf8, encoding_of
from mdpipe._readers.files import DataFile, RemoteError, decompressed, for_each

MAX_LINE_BYTES = 2**28
HEAD_BYTES = 2**16
COMPRESSED_SUFFIXES = ("", ".gz", ".bz2", ".xz", ".zst", ".zstd")

_BOM = codecs.BOM_UTF8
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1\x15": "a Parquet file"}


def _refuse_other_formats(path: str, head: bytes) -> None:
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise ValueError(f"{path} is {kind}, not text")
    if head.startswith(b"ustar", 257):
        import tarfile

        with contextlib.suppress(tarfile.HeaderError):  # Text can hold that word, but not the checksum.
            tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
            raise ValueError(f"{path} is a tar archive, not text; unpack it first")


def tidy(data: bytes) -> bytes:
    """Ends every line with a bare line feed, and removes byte order marks from the starts of lines."""
    if not data.endswith(b"\n"):
        data += b"\n"
    if b"\r" in data:
        # On Windows, Python's csv module ends a line with two carriage returns by default.
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
    if _BOM[:1] in data:
        data = data.removeprefix(_BOM).replace(b"\n" + _BOM, b"\n")
    return data


@dataclass(frozen=True)
class Piece:
    """Some whole lines of a file, and what is needed to work out their line numbers."""

    data: bytes
    origin: int
    """The offset in the file from which `lines_before` is counted."""
    lines_before: int
    offset: int | None = None
    """Where it begins in a seekable file, if that is known."""


class TextFile:
    """Only plain UTF-8 is `seekable`, and so cut into splits. Any other file is one split."""

    def __init__(self, file: DataFile, encoding: str | None) -> None:
        self.file = file
        self.start = 0
        """Where the rows begin, in bytes of UTF-8."""
        self._split_bytes = splits.SPLIT_BYTES
        self._line_counts = [0]
        with self._explained(), file.open() as raw:
            stream = decompressed(raw)
            head, self.compressed = stream.read(HEAD_BYTES), stream is not raw
        _refuse_other_formats(file.path, head)
        self._encoding = encoding_of(file.path, head, encoding)
        text = head.decode(self._encoding, "replace")
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")[:-1]
        # Excel for Mac ends rows with a carriage return, and lines inside a cell with a line feed.
        self._ends_in_cr = text.count("\r") > text.count("\n")
        self._recoded = self._encoding != "utf-8" or self._ends_in_cr
        self.seekable = not (self.compressed or self._recoded)

    @property
    def num_splits(self) -> int:
        return max(1, -(-(self.file.size - self.start) // self._split_bytes)) if self.seekable else 1

    def split_sizes(self) -> list[int]:
        whole = self.num_splits - 1
        return [self._split_bytes] * whole + [max(0, self.file.size - self.start - whole * self._split_bytes)]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError | RemoteError) or self.file.path in str(error):
                raise
            raise ValueError(f"{self.file.path} is truncated or damaged: {error}") from error

    @contextlib.contextmanager
    def open(self, stop: int | None = None) -> Iterator[IO[bytes]]:
        with (
            self._explained(),
            self.file.open(stop) as raw,
            decompressed(raw) if self.compressed else raw as stream,
        ):
            if self._recoded:
                newline = None if self._ends_in_cr else ""
                with io.BufferedReader(AsUtf8(stream, self._encoding, newline)) as utf8:
                    yield utf8
            else:
                yield stream

    def _rest_of_line(self, stream: IO[bytes]) -> bytes:
        line = stream.readline(MAX_LINE_BYTES + 1)
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(f"{self.file.path} has a line longer than the limit of {MAX_LINE_BYTES} bytes")
        return line

    def skip_lines(self, count: int) -> None:
        """Move `start` past this many lines."""
        with self.open() as stream:
            stream.read(self.start)
            while count and (line := self._rest_of_line(stream)):
                self.start += len(line)
                count -= 1

    def line_start(self, offset: int) -> int:
        """The start of the first line at or after `offset`, in a seekable file."""
        if offset <= self.start or offset >= self.file.size:
            return min(max(offset, self.start), self.file.size)
        with self.open() as stream:
            stream.seek(offset - 1)
            return offset - 1 + len(self._rest_of_line(stream))

    def span(self, split: int) -> tuple[int, int | None]:
        """The start and end offsets of the lines that begin in a split. None is the end of the file."""
        if not self.seekable:
            return self.start, None
        offset = self.start + split * self._split_bytes
        return self.line_start(offset), self.line_start(offset + self._split_bytes)

    def pieces(self, start: int, end: int | None, size: int | None = None) -> Generator[Piece, None, None]:
        """The lines between two offsets from `span`, about `size` bytes at a time."""
        size = size or splits.PIECE_BYTES
        with self.open(end) as stream:
            if self.seekable:
                stream.seek(start)
                origin, lines = start, 0
            else:
                origin, lines = 0, stream.read(start).count(b"\n")
            while True:
                data = stream.read(size if end is None else min(size, end - start))
                if data and not data.endswith(b"\n"):
                    data += self._rest_of_line(stream)
                self.file.check()  # A file that shrinks while it is read would otherwise just end early.
                if not data:
                    return
                yield Piece(tidy(data), origin, lines, start if self.seekable else None)
                start += len(data)
                lines += data.count(b"\n")

    def head(self, size: int = HEAD_BYTES) -> Piece:
        with contextlib.closing(self.pieces(self.start, None, size)) as pieces:
            return next(pieces, Piece(b"", 0, 0))

    def _lines_before(self, offset: int) -> int:
        """Only error messages need this, so lines are counted on demand and the counts are kept."""
        counts, step = self._line_counts, 2**20
        with self.file.open() as raw:
            while len(counts) <= offset // step:
                raw.seek((len(counts) - 1) * step)
                counts.append(counts[-1] + raw.read(step).count(b"\n"))
            raw.seek(offset - offset % step)
            return counts[offset // step] + raw.read(offset % step).count(b"\n")

    def line_number(self, piece: Piece, line: int) -> int:
        """Turns a line's index in a piece into its line number in the file."""
        return self._lines_before(piece.origin) + piece.lines_before + line + 1

    def error(self, piece: Piece, line: int, cause: str | Exception) -> ValueError:
        if isinstance(cause, UnicodeDecodeError):
            cause = f"it is not valid {self._encoding.upper()}; name the file's `encoding`, such as 'cp1252'"
        return ValueError(f"{self.file.path}, line {self.line_number(piece, line)}: {cause}")


def text_files(files: list[DataFile], encoding: str | None) -> list[TextFile]:
    return for_each(lambda file: TextFile(file, encoding), files, files)
