"""The size of an image, read from its file's header before any pixel is decoded."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

MAX_PIXELS = 2**28


def check_pixels(kind: str, height: int, width: int) -> None:
    if height <= 0 or width <= 0:
        raise ValueError(f"the {kind} header gives an empty size, {width}x{height}")
    if height * width > MAX_PIXELS:
        raise ValueError(f"the {kind} image is {width}x{height}, over the limit of {MAX_PIXELS:,} pixels")


def check_header(data: memoryview) -> str:
    """The name of the format, for any but JPEG. Refuses unknown ones, and sizes over the limit."""
    start = bytes(data[:64])
    for kind, (signature, size) in _FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            try:
                width, height = size(data)
            except (struct.error, LookupError):
                raise ValueError(f"the {kind} header is truncated or damaged") from None
            check_pixels(kind, height, width)
            return kind
    raise ValueError(f"the data is not a JPEG, {', '.join(_FORMATS)} image: it starts with {start[:16]!r}")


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


class Tag(NamedTuple):
    """The first value of a TIFF tag, and where its bytes lie in the file."""

    value: int
    at: int
    code: str  # for `struct`


def tiff_tags(data: memoryview) -> dict[int, Tag]:
    """The integer tags of a TIFF's first image."""
    order = "<" if bytes(data[:2]) == b"II" else ">"
    big = 43 in data[2:4]
    offset, counter = (order + "Q", order + "Q") if big else (order + "I", order + "H")
    (start,) = struct.unpack_from(offset, data, 8 if big else 4)
    (entries,) = struct.unpack_from(counter, data, min(start, len(data)))
    tags, word = {}, struct.calcsize(offset)
    for entry in range(min(entries, 2**16)):
        at = start + struct.calcsize(counter) + entry * (4 + 2 * word)
        tag, kind, count = struct.unpack_from(f"{order}HH{offset[1]}", data, at)
        if kind in _TIFF_INTEGERS and count:
            code, at = order + _TIFF_INTEGERS[kind], at + 4 + word
            if count * struct.calcsize(code) > word:  # too long for the entry, which then gives their place
                (at,) = struct.unpack_from(offset, data, at)
            if at + struct.calcsize(code) <= len(data):
                tags[tag] = Tag(struct.unpack_from(code, data, at)[0], at, code)
    return tags


def _tiff(data: memoryview) -> tuple[int, ...]:
    tags = tiff_tags(data)
    return tags[256].value, tags[257].value


def pnm_numbers(data: memoryview) -> list[int]:
    """Width, height and, unless it is a bitmap, the value of white."""
    numbers = re.findall(rb"\d{1,18}", re.sub(rb"#[^\r\n]*", b"", bytes(data[2:4096])))
    return [int(number) for number in numbers[:3]]


def _pnm(data: memoryview) -> tuple[int, ...]:
    numbers = pnm_numbers(data)
    return numbers[0], numbers[1]


def _avif(data: memoryview) -> tuple[int, ...]:
    """The largest of the sizes given: tiles and thumbnails have theirs too."""
    boxes = re.findall(rb"\0\0\0\x14ispe\0{4}(.{8})", data, re.DOTALL)
    return sorted((struct.unpack(">II", box) for box in boxes), key=lambda size: size[0] * size[1])[-1]


def _jpeg_2000(data: memoryview) -> tuple[int, ...]:
    found = re.search(rb"jp2c(?:.{8})??\xff\x4f\xff\x51", data, re.DOTALL)
    right, bottom, left, top = struct.unpack_from(">4I", data, found.end() + 4 if found else len(data))
    return right - left, bottom - top


_TIFF_INTEGERS = {3: "H", 4: "I", 16: "Q"}
_FORMATS = {
    "PNG": (rb"\x89PNG\r\n\x1a\n", _png),
    "BMP": (rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0", _bmp),
    "GIF": (rb"GIF8[79]a", _gif),
    "WebP": (rb"RIFF....WEBP", _webp),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", _tiff),
    "PNM": (rb"P[1-6]\s", _pnm),
    "AVIF": (rb"....ftyp(?:....)*?avi[fs]", _avif),
    "JPEG 2000": (rb"\0\0\0\x0cjP  \r\n\x87\n", _jpeg_2000),
}
