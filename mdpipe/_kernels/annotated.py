"""Boxes, keypoints, masks and labels: their checks, and how each follows an image that moves."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdpipe._kernels.libraries import pillow
from mdpipe._kernels.step import F32, U8, Array

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
KINDS = ("image", "mask", "masks", *BOX_FORMATS, "keypoints", "label")

_MASK_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM")  # JPEG would have blended the classes
_CORNERS = np.array([[0, 1], [2, 1], [0, 3], [2, 3]])
_NOTHING = 1e-6  # pixels; the rounding that can be left of a box outside the image


@dataclass(frozen=True)
class Role:
    column: str
    kind: str
    fill: int = 0  # a mask's class for pixels from outside the image

    def __str__(self) -> str:
        return f'column "{self.column}", whose role is "{self.kind}",'


Roles = tuple[Role, ...]  # one for each input column


def _coordinates(value: Any, role: Role) -> Array:
    try:
        x = np.asarray(value)
        x = np.array(x.tolist()) if x.dtype.kind == "O" else x
    except ValueError:
        raise ValueError(f"{role} has lines of different lengths") from None
    if x.dtype.kind not in "iuf":
        found = x.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{role} must be an array of numbers, not {found}")
    return x if x.dtype.char in "fd" else x.astype(F32)


def as_boxes(value: Any, role: Role) -> Array:
    """Floats of shape (N, 4), or wider."""
    x = _coordinates(value, role)
    if not x.size and (x.ndim != 2 or x.shape[1] < 4):
        return np.empty((0, 4), x.dtype)
    if x.ndim != 2 or x.shape[1] < 4:
        raise ValueError(f"{role} must have a line for each box, (N, 4), not shape {x.shape}")
    sizes = x[:, 2:4] - x[:, :2] if role.kind == "xyxy" else x[:, 2:4]
    sound = (sizes >= 0).all(axis=1) & np.isfinite(x[:, :4]).all(axis=1)
    if not sound.all():
        raise ValueError(
            f"{role} has the box {x[~sound][0, :4].tolist()}, whose size is negative or not a number; "
            f"is its format another of {', '.join(BOX_FORMATS)}?"
        )
    return x


def as_keypoints(value: Any, role: Role) -> Array:
    """Floats: (x, y) or (x, y, visibility) on the last axis, or COCO's triples in a line for each object."""
    x = _coordinates(value, role)
    if x.size and not (x.ndim and (x.shape[-1] in (2, 3) or (x.ndim < 3 and x.shape[-1] % 3 == 0))):
        raise ValueError(f"{role} must have shape (..., 2), (..., 3) or (N, 3 * K), not {x.shape}")
    return x


def decode_mask(value: Any, role: Role) -> Any:
    """A file's class numbers: a palette is not applied, and 16 bits are kept. Other values pass."""
    if isinstance(value, np.ndarray) and (value.dtype.kind, value.ndim) in (("u", 1), ("S", 0)):
        value = value.tobytes()
    if not isinstance(value, bytes | bytearray | memoryview):
        return value
    try:
        with pillow().open(io.BytesIO(value), formats=_MASK_FORMATS) as image:
            x = np.array(image)
    except (OSError, SyntaxError) as error:
        formats = ", ".join(_MASK_FORMATS)
        raise ValueError(f"{role} is damaged, or is not a file of one of {formats}") from error
    return (x != 0).view(U8) if x.dtype == bool else x.astype(x.dtype.newbyteorder("="), copy=False)


def move_boxes(x: Array, kind: str, maps: list[Array], size: tuple[int, int]) -> tuple[Array, Array]:
    """The upright box round each moved one, clipped to the image; and whether anything is left of each."""
    ends = x[:, :4].astype(np.float64)
    if kind == "cxcywh":
        ends[:, :2] -= ends[:, 2:] / 2
    if kind != "xyxy":
        ends[:, 2:] += ends[:, :2]
    kept = (ends[:, 2:] > ends[:, :2]).all(axis=1)
    for matrix in maps:
        corners = ends[:, _CORNERS] @ matrix[:, :2].T + matrix[:, 2]
        corners = np.minimum(np.maximum(corners, 0), size[::-1])
        ends[:, :2], ends[:, 2:] = corners.min(axis=1), corners.max(axis=1)
        kept &= (ends[:, 2:] - ends[:, :2] > _NOTHING).all(axis=1)
    if kind != "xyxy":
        ends[:, 2:] -= ends[:, :2]
    if kind == "cxcywh":
        ends[:, :2] += ends[:, 2:] / 2
    out = x.copy()
    out[:, :4] = ends
    return out, np.asarray(kept)


def move_keypoints(x: Array, maps: list[Array], size: tuple[int, int], origin: float) -> Array:
    """`origin` is where in the first pixel the point (0, 0) lies. Points that leave become invisible."""
    if not x.size:
        return x
    points = x.reshape(-1, 2 if x.shape[-1] == 2 else 3).astype(np.float64)
    flagged = points.shape[1] == 3
    placed = points.any(axis=1) if flagged else slice(None)  # COCO writes (0, 0, 0) for a missing point
    for matrix in maps:
        places = (points[placed, :2] + origin) @ matrix[:, :2].T + matrix[:, 2]
        points[placed, :2] = places - origin
        if flagged:
            points[placed, 2] *= ((places >= 0) & (places < size[::-1])).all(axis=1)
    return points.astype(x.dtype).reshape(x.shape)


def is_per_box(value: Any, role: Role) -> bool:
    """Whether the value has an entry for each box, which goes when the box does."""
    if role.kind == "keypoints":
        return bool(value.ndim > 2 or (value.ndim == 2 and value.shape[1] > 3))
    return role.kind in ("masks", "label")


def keep(value: Any, role: Role, kept: Array) -> Any:
    """The entries of the boxes that are left."""
    listed = isinstance(value, list | tuple)
    x = value if listed else np.asanyarray(value)
    count = len(x) if listed or x.ndim else None
    if count != len(kept):
        found = "one value" if count is None else f"{count} entries"
        raise ValueError(
            f"{role} has {found} for {len(kept)} boxes. Leave what describes the whole image "
            "out of input_columns"
        )
    if kept.all():
        return value
    return [entry for entry, stays in zip(x, kept) if stays] if listed else x[kept]
