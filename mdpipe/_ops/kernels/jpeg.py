"""JPEG files, through libjpeg-turbo: whole, in part, or at a reduced size."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

import numpy as np

from mdpipe._ops.kernels import turbojpeg
from mdpipe._ops.kernels.headers import check_pixels
from mdpipe._ops.kernels.libraries import decode_with_opencv, opencv
from mdpipe._ops.kernels.resize import Box
from mdpipe._ops.kernels.step import U8, Array

SIGNATURE = b"\xff\xd8\xff"

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # of a segment, or the end of the image
_END = b"\xff\xd9"
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_SCAN, _RESTARTS, _PROFILE = 0xDA, 0xDD, 0xE2

# libjpeg's warnings. Only the first of a decode is reported.
_UNREAD_DATA = "extraneous bytes before marker 0xd9"
_HARMLESS = re.compile("extraneous bytes before marker 0x(?!d[0-7])|Invalid SOS parameters")
_UNUSUAL = re.compile("subsampling|Adobe color transform")  # libjpeg reads these, TurboJPEG does not
_DAMAGE = re.compile("[Pp]remature end|Corrupt JPEG")


@functools.cache
def library() -> Any:
    return importlib.import_module("simplejpeg")


class Jpeg:
    """A file whose header has been read and found to be within the limit."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._segments: list[tuple[int, int]] = []
        frame, restarts, at = 0, False, 2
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
                restarts = restarts or (marker == _RESTARTS and any(data[at + 2 : at + 4]))
                self._segments.append((at - 2, at + length))
                at += length
            if not frame:
                raise ValueError("the JPEG data is damaged: it has no frame header")
            self._one_scan = data[frame - 1] in _SEQUENTIAL_FRAMES and data[at + 2] == data[frame + 7]
            self._inks = data[frame + 7] == 4
        except IndexError:
            raise ValueError("the JPEG data is truncated: it ends within its header") from None
        self._height_at, self._scan_at, self._restarts = frame + 3, at, restarts

    def decode(self, shrink: int = 1) -> Array:
        """RGB pixels. With `shrink` at 2, 4 or 8 the sides may be up to that many times shorter."""
        try:
            return self._pixels(self.data, shrink)
        except ValueError:
            pass
        body = bytes(self.data[self._scan_at :])
        ended = _END in body
        # A file of one scan may lack nothing but its last marker.
        tidy = self._tidy_header() + body + (b"" if ended or not self._one_scan else _END)
        try:
            return self._pixels(tidy, shrink)
        except ValueError as error:
            problem = str(error)
        if not ended:
            raise ValueError("the JPEG data is truncated")
        if _HARMLESS.search(problem):
            try:
                return self._pixels(tidy, shrink, strict=False)
            except ValueError as error:
                problem = str(error)
        if _UNUSUAL.search(problem):
            return decode_with_opencv(tidy, "JPEG")
        state = "damaged" if _DAMAGE.search(problem) else "not readable"
        raise ValueError(f"the JPEG data is {state}: {problem}")

    def _pixels(self, data: bytes | memoryview, shrink: int, **options: Any) -> Array:
        if shrink > 1:
            options.update(min_height=-(-self.height // shrink), min_width=-(-self.width // shrink))
        pixels: Array = library().decode_jpeg(data, "CMYK" if self._inks else "RGB", **options)
        if self._inks:  # stored inverted, so a colour is the product of its ink and black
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
        plain = self._one_scan and not self._inks and self.data[-2:] == _END
        if plain and (pixels := turbojpeg.decode_region(self.data, box)) is not None:
            return pixels
        return box.cut(self.decode_top(box.top + box.height))

    def decode_top(self, lines: int) -> Array:
        """At least the first `lines` lines, exactly as `decode` gives them.

        The decoder is shown a header with a smaller height. It stops there, skips to the end of the
        file, and warns of the bytes it skipped; if that is its first warning, all before it was sound.
        """
        kept = (lines + 2 + 15) // 16 * 16  # chroma is interpolated from the line below
        if kept >= self.height or not self._one_scan or self._restarts or self._inks:
            return self.decode()
        shorter = bytearray(self.data)
        shorter[self._height_at : self._height_at + 2] = kept.to_bytes(2, "big")
        pixels = np.empty((kept, self.width, 3), U8)
        try:
            library().decode_jpeg(shorter, buffer=pixels)
        except ValueError as error:
            if _UNREAD_DATA not in str(error):
                return self.decode()
        return pixels
