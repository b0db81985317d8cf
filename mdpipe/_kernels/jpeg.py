"""JPEG files, through libjpeg-turbo: whole, in part, or at a reduced size."""

from __future__ import annotations

import functools
import importlib
import re
from contextlib import suppress
from typing import Any

import numpy as np

from mdpipe._kernels import turbojpeg
from mdpipe._kernels.headers import check_pixels
from mdpipe._kernels.libraries import decode_with_opencv, opencv
from mdpipe._kernels.resize import Box
from mdpipe._kernels.step import Array

SIGNATURE = b"\xff\xd8\xff"

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # of a segment, or the end of the image
_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_END = b"\xff\xd9"
_FILLER = bytes(range(37, 255, 7))  # any bytes but 0xFF, which begins a marker
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_SCAN, _PROFILE = 0xDA, 0xE2


@functools.cache
def library() -> Any:
    return importlib.import_module("simplejpeg")


class Jpeg:
    """A file whose header has been read and found to be within the limit."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._segments: list[tuple[int, int]] = []
        frame, at = 0, 2
        try:
            while True:
                found = _MARKER.search(data, at)
                at = found.end() if found else len(data)
                marker, length = data[at - 1], data[at] << 8 | data[at + 1]
                if marker == _SCAN:
                    break
                if marker in _FRAMES and not frame:
                    frame = at
                    self.height = data[at + 3] << 8 | data[at + 4]
                    self.width = data[at + 5] << 8 | data[at + 6]
                    check_pixels("JPEG", self.height, self.width)
                self._segments.append((at - 2, at + length))
                at += length
            if not frame:
                raise ValueError("the JPEG data is damaged: it has no frame header")
            self._one_scan = data[frame - 1] in _SEQUENTIAL_FRAMES and data[at + 2] == data[frame + 7]
            self._is_cmyk = data[frame + 7] == 4
        except IndexError:
            raise ValueError("the JPEG data is truncated: it ends within its header") from None
        self._scan_at = at

    def decode(self, shrink: int = 1) -> Array:
        """RGB pixels. With `shrink` at 2, 4 or 8 the sides may be up to that many times shorter."""
        try:
            return self._pixels(self.data, shrink)
        except ValueError:
            pass
        # libjpeg warns alike of damage and of harmless faults. Remove the harmless ones, and try again.
        body = bytearray(self.data[self._scan_at :])
        ended = _END in body
        if self._one_scan:
            end = int.from_bytes(body[:2], "big")
            body[end - 3 : end] = b"\0\x3f\0"  # the range of coefficients, which some cameras leave blank
            body += b"" if ended else _END
        header = self._tidy_header()
        tidy = header + body
        try:
            return self._pixels(tidy, shrink)
        except ValueError as error:
            problem = str(error)
        if not ended:
            raise ValueError("the JPEG data is truncated")
        try:
            library().decode_jpeg_header(tidy)
        except (ValueError, KeyError):  # libjpeg, in OpenCV, reads layouts that TurboJPEG has no name for
            return decode_with_opencv(tidy, "JPEG")
        with suppress(ValueError):
            # Unused bytes after a scan are harmless. Only a scan that lacks data reads bytes added to it.
            pixels = self._pixels(tidy, shrink, strict=False)
            filled = header + _with_filler(bytes(body), self._one_scan)
            if np.array_equal(pixels, self._pixels(filled, shrink, strict=False)):
                return pixels
        raise ValueError(f"the JPEG data is damaged, or of a kind that cannot be read: {problem}")

    def _pixels(self, data: bytes | memoryview, shrink: int, **options: Any) -> Array:
        if shrink > 1:
            options.update(min_height=-(-self.height // shrink), min_width=-(-self.width // shrink))
        pixels: Array = library().decode_jpeg(data, "CMYK" if self._is_cmyk else "RGB", **options)
        if self._is_cmyk:  # stored inverted, so a colour is the product of its ink and black
            *colours, black = opencv().split(pixels)
            pixels = opencv().merge([opencv().multiply(each, black, scale=1 / 255) for each in colours])
        return pixels

    def _tidy_header(self) -> bytes:
        """Up to the first scan's marker, without the stray bytes and metadata that libjpeg warns of."""
        header = bytearray(b"\xff\xd8")
        for start, end in self._segments:
            segment = bytearray(self.data[start:end])
            if segment[1:2] + segment[4:9] == b"\xe0JFIF\0":
                segment[9:10] = b"\1"  # the only major version there is
            if segment[1] != _PROFILE:
                header += segment
        return bytes(header) + bytes([0xFF, _SCAN])

    def decode_part(self, box: Box) -> Array:
        """The pixels in a box, exactly as `decode` gives them."""
        plain = self._one_scan and not self._is_cmyk and self.data[-2:] == _END
        if plain and (pixels := turbojpeg.decode_region(self.data, box)) is not None:
            return pixels
        return box.cut(self.decode())


def _with_filler(body: bytes, one_scan: bool) -> bytes:
    """A file from its first scan's header on, with bytes added wherever coded data ends."""
    parts, at = [], 0
    while True:
        start = at + max(2, int.from_bytes(body[at : at + 2], "big"))
        found = _MARKER.search(body, start)
        if found is None:
            raise ValueError("no end marker")
        pieces = _RESTART.split(body[start : found.start()])
        restarts = [bytes([0xFF, 0xD0 + number % 8]) for number in range(len(pieces) // 2 + 1)]
        if pieces[1::2] != restarts[:-1]:
            raise ValueError("a restart marker is missing")
        if one_scan and len(pieces) > 1:
            # Unused bytes before a restart marker mean damage. To show that those warned of are at the
            # very end instead, put a byte with the other first bit in place of the last.
            last = pieces[-1].rstrip(b"\xff")
            pieces[-1] = last[:-1].rstrip(b"\xff") + (b"\x40" if last[-1:] >= b"\x80" else b"\xa5")
        # The last interval gets a restart marker too, in case the scan was cut just before one.
        filled = [data.rstrip(b"\xff") + _FILLER + marker for data, marker in zip(pieces[::2], restarts)]
        parts += [body[at:start], *filled, _FILLER, found.group()]
        if found.group() == _END:
            return b"".join(parts)
        at = found.end()
