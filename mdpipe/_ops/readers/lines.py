"""A text file, however it was saved, as pieces of whole UTF-8 lines that end in a line feed."""

from __future__ import annotations

import codecs
import contextlib
import io
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any

from mdpipe._ops.readers import blocks
from mdpipe._ops.readers.files import DataFile

MAX_LINE_BYTES = 2**28
HEAD_BYTES = 2**16
COMPRESSED_SUFFIXES = ("", ".gz", ".bz2", ".xz", ".zst", ".zstd")

_BOM = codecs.BOM_UTF8
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    _BOM: "utf-8",
}
_OTHER_FORMATS = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1\x15": "a Parquet file"}


def _unpacked(raw: IO[bytes]) -> Any:
    """A stream of the file's content. The content, not the name, tells whether it is compressed."""
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.GzipFile(fileobj=raw)
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        import bz2

        return bz2.BZ2File(raw)
    if magic.startswith(b"\xfd7zXZ\0"):
        import lzma

        return lzma.LZMAFile(raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
    return raw


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if given is not None:
        return codecs.lookup(given).name
    # UTF-16 with no mark: ASCII leaves a zero in every other byte, and so does each line end.
    for name, zeros in (("utf-16-le", head[1::2].count(0)), ("utf-16-be", head[0::2].count(0))):
        ends = head.decode(name, "replace").count("\n") if zeros else 0
        if zeros > max(1, len(head) // 4) or (
            ends > 1 and zeros > head.count(0) * 0.8 and ends > head.count(b"\n") * 0.6
        ):
            return name
    return "utf-8"


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


class _AsUtf8(io.RawIOBase):
    """Bytes that the encoding does not allow come out as invalid UTF-8, so that only their row is lost."""

    def __init__(self, stream: IO[bytes], encoding: str, newline: str | None) -> None:
        codecs.register_error("mdpipe.mark", _mark_undecodable)
        self._text = io.TextIOWrapper(stream, encoding, "mdpipe.mark", newline)
        self._ready = b""

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._text.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        ready = self._ready or self._text.read(len(buffer)).encode(errors="surrogateescape")
        data, self._ready = ready[: len(buffer)], ready[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def tidy(data: bytes) -> bytes:
    """Whole lines, less carriage returns before their ends and byte order marks at their starts."""
    if not data.endswith(b"\n"):
        data += b"\n"
    if b"\r" in data:
        # Python's csv module, on Windows, writes two unless told otherwise.
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
    if _BOM[:1] in data:
        data = data.removeprefix(_BOM).replace(b"\n" + _BOM, b"\n")
    return data


@dataclass(frozen=True)
class Piece:
    data: bytes
    origin: int
    """The offset in the file from which `lines_before` is counted."""
    lines_before: int


class TextFile:
    def __init__(self, file: DataFile, encoding: str | None) -> None:
        self.file = file
        self.start = 0
        """Where the rows begin, in bytes of UTF-8."""
        self._block_bytes = blocks.BLOCK_BYTES
        self._line_counts = [0]
        with self._explained(), file.open() as raw:
            stream = _unpacked(raw)
            head, compressed = stream.read(HEAD_BYTES), stream is not raw
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise ValueError(f"{file.path} is {kind}, not text")
        if head[257:263] in (b"ustar\0", b"ustar "):
            raise ValueError(f"{file.path} is a tar archive, not text; unpack it first")
        self._encoding = _encoding_of(head, encoding)
        text = head.decode(self._encoding, "replace")
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")[:-1]
        # Excel for Mac ends rows with a carriage return, and lines inside a cell with a line feed.
        self._ends_in_cr = text.count("\r") > text.count("\n")
        self._recoded = self._encoding != "utf-8" or self._ends_in_cr
        self.seekable = not (compressed or self._recoded)

    @property
    def num_blocks(self) -> int:
        return max(1, -(-(self.file.size - self.start) // self._block_bytes)) if self.seekable else 1

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            damaged = (
                isinstance(error, OSError | EOFError | UnicodeError | zlib.error)
                or type(error).__name__ == "LZMAError"
            )
            if not damaged or self.file.path in str(error):
                raise
            raise ValueError(f"{self.file.path} is truncated or damaged: {error}") from error

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._explained(), self.file.open() as raw, _unpacked(raw) as stream:
            if self._recoded:
                with io.BufferedReader(
                    _AsUtf8(stream, self._encoding, None if self._ends_in_cr else "")
                ) as utf8:
                    yield utf8
            else:
                yield stream

    def _rest_of_line(self, stream: IO[bytes]) -> bytes:
        line = stream.readline(MAX_LINE_BYTES + 1)
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(f"{self.file.path} has a line longer than the limit of {MAX_LINE_BYTES} bytes")
        return line

    def skip_lines(self, count: int) -> None:
        """Move `start` on."""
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

    def span(self, block: int) -> tuple[int, int | None]:
        """The bytes of the lines that begin in a block."""
        if not self.seekable:
            return self.start, None
        offset = self.start + block * self._block_bytes
        return self.line_start(offset), self.line_start(offset + self._block_bytes)

    def pieces(self, start: int, end: int | None, size: int | None = None) -> Generator[Piece, None, None]:
        """From one line's start to another's, or to the end of the file."""
        size = size or blocks.PIECE_BYTES
        with self.open() as stream:
            if self.seekable:
                stream.seek(start)
                origin, lines = start, 0
            else:
                origin, lines = 0, stream.read(start).count(b"\n")
            while True:
                data = stream.read(size if end is None else min(size, end - start))
                if data and not data.endswith(b"\n"):
                    data += self._rest_of_line(stream)
                self.file.check()  # Or a file that was cut short would pass for a shorter one.
                if not data:
                    return
                yield Piece(tidy(data), origin, lines)
                start += len(data)
                lines += data.count(b"\n")

    def head(self, size: int = HEAD_BYTES) -> Piece:
        with contextlib.closing(self.pieces(self.start, None, size)) as pieces:
            return next(pieces, Piece(b"", 0, 0))

    def _lines_before(self, offset: int) -> int:
        """Counted only for messages, and then once a process."""
        counts, step = self._line_counts, 2**20
        with self.file.open() as raw:
            while len(counts) <= offset // step:
                raw.seek((len(counts) - 1) * step)
                counts.append(counts[-1] + raw.read(step).count(b"\n"))
            raw.seek(offset - offset % step)
            return counts[offset // step] + raw.read(offset % step).count(b"\n")

    def line_number(self, piece: Piece, line: int) -> int:
        """The number in the file, from 1, of a piece's line, counted from 0."""
        return self._lines_before(piece.origin) + piece.lines_before + line + 1

    def error(self, piece: Piece, line: int, cause: str | Exception) -> ValueError:
        if isinstance(cause, UnicodeDecodeError):
            cause = f"it is not valid {self._encoding.upper()}; name the file's `encoding`, such as 'cp1252'"
        return ValueError(f"{self.file.path}, line {self.line_number(piece, line)}: {cause}")
