"""Turning a file's bytes into UTF-8. charset-normalizer tells the Unicode encodings apart."""

from __future__ import annotations

import codecs
import io
import logging
import math
from typing import IO, Any

_log = logging.getLogger("mdpipe")

# Code pages are left out: nothing in a file can confirm a guess between them.
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# The library rules out UTF-16 at one unpaired surrogate, such as half an emoji at the end of the sample.
_NO_SURROGATES = bytes.maketrans(bytes(range(0xD8, 0xE0)), b"N" * 8)


def _has_same_lines(sample: bytes, text: str) -> bool:
    """Whether the bytes bear out a guess: UTF-16 and UTF-32 write each line end with a zero byte."""
    return b"\0" in sample and 2 * sum(map(text.count, "\r\n")) >= sum(map(sample.count, b"\r\n"))


def encoding_of(path: str, head: bytes, given: str | None) -> str:
    """The codec for a file that begins with `head`. Warns wherever it could be the wrong one."""
    from charset_normalizer import from_bytes

    # With no zero bytes, only a byte order mark can show the encoding. Four bytes do, and are far faster.
    sample = head[: len(head) // 2 * 2 if b"\0" in head else 4].translate(_NO_SURROGATES)
    guesses = from_bytes(sample, cp_isolation=_UNICODE, threshold=math.inf, preemptive_behaviour=False)
    best = next((each for each in guesses if each.bom or _has_same_lines(sample, str(each))), None)
    found = codecs.lookup(best.encoding).name if best else "utf-8"
    has_mark = head.startswith(codecs.BOM_UTF8) or bool(best and best.bom)
    if given is None:
        if b"\0" in head and not has_mark:
            message = "%s has zero bytes and no byte order mark; reading it as %s. Pass `encoding` to be sure"
            _log.warning(message, path, found.upper())
        return found
    given = codecs.lookup(given).name
    if not has_mark:
        return found if found.startswith(given) else given  # "utf-16" leaves the byte order open.
    if head.decode(given, "replace").lstrip("\ufeff") == head.decode(found, "replace").lstrip("\ufeff"):
        return found
    message = "%s begins with the byte order mark of %s, but is read as %s, as `encoding` asks"
    _log.warning(message, path, found.upper(), given.upper())
    return given


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


class AsUtf8(io.RawIOBase):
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
