"""The size of an image, read from its file's header before any pixel is decoded."""

from __future__ import annotations

import re
import struct

MAX_PIXELS = 2**28


def check_pixels(kind: str, height: int, width: int) -> None:
    if height <= 0 or width <= 0:
        raise ValueError(f"the {kind} header gives an empty size, {width}x{height}")
    if height * width > MAX_PIXELS:
        raise ValueError(f"the {kind} image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")


def check_header(data: memoryview) -> str:
    """The name of the format, for any but JPEG. Refuses unknown ones, and sizes over the limit."""
    start = bytes(data[:16])
    for kind, (signature, size) in _FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            try:
                width, height = size(data)
            except (struct.error, LookupError):
                raise ValueError(f"the {kind} header is truncated or damaged") from None
            check_pixels(kind, height, width)
            return kind
    raise ValueError(f"the data is not a JPEG, {', '.join(_FORMATS)} image: it starts with {start!r}")


def _png(data: memoryview) -> tuple[int, ...]:
    return struct.unpack_from(">II", data, 16)


def _bmp(data: memoryview) -> tuple[int, ...]:
    width, height = struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)
    return width, abs(height)  # negative when stored from the top


def _gif(data: memoryview) -> tuple[int, ...]:
    return struct.unpack_from("<HH", data, 6)


def _webp(data: memoryview) -> tuple[int, ...]:
    if bytes(data[12:16]) == b"VP8X":
        width, height = (int.from_bytes(part, "little") + 1 for part in struct.unpack_from("3s3s", data, 24))
        return width, height
    if bytes(data[12:16]) == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))


def _tiff(data: memoryview) -> tuple[int, ...]:
    order = "<" if bytes(data[:2]) == b"II" else ">"
    big = 43 in data[2:4]
    offset, counter = (order + "Q", order + "Q") if big else (order + "I", order + "H")
    (at,) = struct.unpack_from(offset, data, 8 if big else 4)
    (entries,) = struct.unpack_from(counter, data, min(at, len(data)))
    sides = {}
    for entry in range(min(entries, 2**16)):
        start = at + struct.calcsize(counter) + entry * (20 if big else 12)
        tag, kind = struct.unpack_from(order + "HH", data, start)
        if tag in (256, 257):
            code = order + {3: "H", 4: "I", 16: "Q"}[kind]
            (sides[tag],) = struct.unpack_from(code, data, start + (12 if big else 8))
    return sides[256], sides[257]


def _pnm(data: memoryview) -> tuple[int, ...]:
    numbers = re.findall(rb"\d{1,18}", re.sub(rb"#[^\r\n]*", b"", bytes(data[2:4096])))
    return int(numbers[0]), int(numbers[1])


_FORMATS = {
    "PNG": (rb"\x89PNG\r\n\x1a\n", _png),
    "BMP": (rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0", _bmp),
    "GIF": (rb"GIF8[79]a", _gif),
    "WebP": (rb"RIFF....WEBP", _webp),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", _tiff),
    "PNM": (rb"P[1-6]\s", _pnm),
}
