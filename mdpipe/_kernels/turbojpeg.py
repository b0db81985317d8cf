"""Decoding one region of a JPEG, with TurboJPEG 3.1 or later where the system or conda has it.

No Python binding offers that call, and no wheel that is kept up carries the library.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from contextlib import suppress

import numpy as np

from mdpipe._kernels.resize import Box
from mdpipe._kernels.step import U8, Array

_NAME = "libturbojpeg.0.dylib" if sys.platform == "darwin" else "libturbojpeg.so.0"
# From turbojpeg.h.
_DECOMPRESS, _RGB = 1, 0
_STOP_ON_WARNING, _SUBSAMPLING, _WIDTH, _HEIGHT = 0, 4, 5, 6
_USUAL_SUBSAMPLINGS = range(4)  # 4:4:4, 4:2:2, 4:2:0 and grey
# Their largest block. Some releases give wrong lines after a skip that ends inside one.
_BLOCK = 16
_MARGIN = 4  # chroma is interpolated from its neighbours, which a region's edge lacks


class _Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in "xywh"]


@functools.cache
def library() -> ctypes.CDLL | None:
    handle, pointer, number, size = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    for path in (os.path.join(sys.prefix, "lib", _NAME), _NAME):
        with suppress(OSError):
            found = ctypes.CDLL(path)
            if hasattr(found, "tj3GetICCProfile"):  # new in 3.1; earlier releases have faults in cropping
                found.tj3Init.restype = handle
                found.tj3Destroy.argtypes = [handle]
                found.tj3Get.argtypes = [handle, number]
                found.tj3Set.argtypes = [handle, number, number]
                found.tj3DecompressHeader.argtypes = [handle, pointer, size]
                found.tj3SetCroppingRegion.argtypes = [handle, _Region]
                found.tj3Decompress8.argtypes = [handle, pointer, size, pointer, number, number]
                return found
    return None


def decode_region(data: memoryview, box: Box) -> Array | None:
    """The RGB pixels in a box of a baseline file. None without the library, or on any warning."""
    turbo = library()
    if turbo is None or not (handle := turbo.tj3Init(_DECOMPRESS)):
        return None
    try:
        file = np.frombuffer(data, U8).ctypes.data, len(data)
        if turbo.tj3Set(handle, _STOP_ON_WARNING, 1) or turbo.tj3DecompressHeader(handle, *file):
            return None
        if turbo.tj3Get(handle, _SUBSAMPLING) not in _USUAL_SUBSAMPLINGS:
            return None
        top, left = (max(0, edge - _MARGIN) // _BLOCK * _BLOCK for edge in (box.top, box.left))
        height = min(turbo.tj3Get(handle, _HEIGHT), box.top + box.height) - top
        width = min(turbo.tj3Get(handle, _WIDTH), box.left + box.width + _MARGIN) - left
        pixels = np.empty((height, width, 3), U8)
        if turbo.tj3SetCroppingRegion(handle, _Region(left, top, width, height)):
            return None
        if turbo.tj3Decompress8(handle, *file, pixels.ctypes.data, 0, _RGB):
            return None
        return Box(box.top - top, box.left - left, box.height, box.width).cut(pixels)
    finally:
        turbo.tj3Destroy(handle)
