"""Image formats other than JPEG, through OpenCV, corrected where its pixels would not be the file's."""

from __future__ import annotations

import struct
import zlib
from contextlib import suppress

import numpy as np

from mdpipe._kernels.headers import check_header, pnm_numbers, tiff_tags
from mdpipe._kernels.libraries import decode_with_opencv, opencv
from mdpipe._kernels.step import U8, Array

# From TIFF 6.0.
_BITS_PER_SAMPLE, _COMPRESSION, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 258, 259, 338, 339
_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA = 1, 2
_SAMPLE_TYPES = {1: "uint", 2: "int", 3: "float", 5: "complex int", 6: "complex"}
_RARE_COMPRESSIONS = {34925: "LZMA", 50000: "Zstandard"}  # from libtiff

_OPTIONAL_IN_OPENCV = {"GIF": ".gif", "AVIF": ".avif", "JPEG 2000": ".jp2"}


def decode(data: memoryview) -> Array:
    """RGB uint8 pixels."""
    kind = check_header(data)
    if kind in _OPTIONAL_IN_OPENCV and not opencv().haveImageWriter(_OPTIONAL_IN_OPENCV[kind]):
        raise ValueError(
            f"this build of OpenCV {opencv().__version__} cannot read {kind}; "
            "upgrade opencv-python-headless, or decode with Pillow in a function"
        )
    if kind == "PNM":
        return _pnm(data)
    if kind == "TIFF":
        return _tiff(data)
    if kind == "PNG":
        return decode_with_opencv(_bare_png(data), kind)
    return decode_with_opencv(_opaque_gif(data) if kind == "GIF" else data, kind)


def _bare_png(data: memoryview) -> bytes:
    """The chunks that hold pixels, checked: libpng complains of damage and of metadata on stderr."""
    kept, at = [data[:8]], 8
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk = data[at : at + length + 12]
        at += length + 12
        if at <= len(data) and kind in (b"IHDR", b"PLTE", b"IDAT", b"IEND"):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
                raise ValueError(f"the PNG data is damaged: the checksum of a {kind.decode()} chunk is wrong")
            kept.append(chunk)
            if kind == b"IEND":
                return b"".join(kept)
    raise ValueError("the PNG data is truncated")


def _tiff(data: memoryview) -> Array:
    tags = tiff_tags(data)
    bits, sample = (tags[tag].value if tag in tags else 1 for tag in (_BITS_PER_SAMPLE, _SAMPLE_FORMAT))
    name = _SAMPLE_TYPES.get(sample, "uint")
    unusable = bits > 16 or name not in ("uint", "int")
    if unusable or (name == "int" and decode_with_opencv(data, "TIFF", any_depth=True).min() < 0):
        raise ValueError(
            f"the TIFF has {'' if unusable else 'negative '}{name}{bits} samples, which have no fixed scale "
            "as 8-bit RGB; read it in a function, with tifffile or Pillow"
        )
    alpha = tags.get(_EXTRA_SAMPLES)
    if alpha is not None and alpha.value == _PLAIN_ALPHA:
        # libtiff multiplies colours by their alpha, unless the file says that this is already done.
        data = memoryview(bytearray(data))
        struct.pack_into(alpha.code, data, alpha.at, _PREMULTIPLIED_ALPHA)
    rare = _RARE_COMPRESSIONS.get(tags[_COMPRESSION].value) if _COMPRESSION in tags else None
    return decode_with_opencv(data, f"{rare}-compressed TIFF" if rare else "TIFF")


def _opaque_gif(data: memoryview) -> memoryview:
    """Without the first frame's transparency, where OpenCV would paint the background colour."""
    edited = bytearray(data)
    with suppress(IndexError):  # the decoder reports a truncated file
        at = 13 + (3 << (data[10] & 7) + 1 if data[10] & 0x80 else 0)  # after the header and the palette
        while data[at] == 0x21:  # an extension: its label, then blocks that begin with their length
            if data[at + 1] == 0xF9:  # graphic control
                edited[at + 3] &= 0xFE
            at += 2
            while data[at]:
                at += data[at] + 1
            at += 1
    return memoryview(edited)


def _pnm(data: memoryview) -> Array:
    """The header gives the value of white, by which OpenCV scales only 8-bit text files."""
    form, numbers = bytes(data[:2]), pnm_numbers(data)
    white = numbers[2] if form not in (b"P1", b"P4") and len(numbers) == 3 else 255
    if white in (0, 255, 65535) or (white < 255 and form in (b"P2", b"P3")):
        return decode_with_opencv(data, "PNM")
    scaled: Array = np.rint(decode_with_opencv(data, "PNM", any_depth=True) / white * 255)
    return scaled.clip(0, 255).astype(U8, order="C")
