"""Replaces neighbouring steps by one that does less work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._kernels import native
from mdpipe._kernels.decode import Decode, DecodeCrop, DecodeShrink
from mdpipe._kernels.libraries import opencv
from mdpipe._kernels.resize import Resize, ResizedCrop
from mdpipe._kernels.step import F32, U8, Array, Step, Uniforms
from mdpipe._kernels.tone import Pointwise, Tone
from mdpipe._shm.columns import Allocate, Values


def fuse(steps: list[Step]) -> list[Step]:
    """A fused step takes as many draws as its parts did, so fusing changes no draw."""
    steps = [*map(_shrink_early, steps, steps[1:]), *steps[-1:]]
    for join in (_join_tones, _join_resizes):
        fused: list[Step] = []
        for step in steps:
            joined = join(fused[-1], step) if fused else None
            if joined is not None:
                fused[-1] = joined
            else:
                fused.append(Tone([step]) if isinstance(step, Pointwise) and step.starts_tone else step)
        steps = fused
    return steps


def _shrink_early(step: Step, following: Step) -> Step:
    if type(step) is not Decode or step.to_pil or type(following) is not Resize:
        return step
    shrinking = DecodeShrink(following)
    shrinking.name = step.name
    return shrinking


def _join_tones(first: Step, second: Step) -> Step | None:
    if isinstance(first, Tone) and isinstance(second, Pointwise) and first.accepts(second):
        return Tone([*first.parts, second])
    return None


def _join_resizes(first: Step, second: Step) -> Step | None:
    if isinstance(first, Decode) and not first.to_pil and isinstance(second, ResizedCrop):
        joined = DecodeCrop(second)
        joined.name = first.name
        return joined
    if (
        type(first) is Resize
        and first.method == "BILINEAR"
        and isinstance(second, Tone)
        and second.transposes
    ):
        return Enlarge(first, second)
    return None


class Enlarge(Step):
    """A bilinear Resize, then a Tone that gives planes.

    Both are linear, so they can change places: the tone runs on the small image, and each plane is
    enlarged straight into the output. That skips the rounding to bytes between them.
    """

    geometric = True
    method = "BILINEAR"

    def __init__(self, resize: Resize, tone: Tone) -> None:
        self.resize, self.tone = resize, tone
        self.name, self.shapes = resize.name, resize.shapes

    def prepare(self) -> None:
        opencv()

    def _is_faster(self, x: Array) -> bool:
        if x.ndim != 4 or x.dtype != U8 or not x.size:
            return False
        height, width = self.resize.target(x.shape[1], x.shape[2])
        return (
            height >= 2 * x.shape[1] and width >= 2 * x.shape[2] and self.tone.affine(x.shape[3]) is not None
        )

    def row_bytes(self, x: Array) -> int:
        return 4 * super().row_bytes(x) if self._is_faster(x) else self.resize.row_bytes(x)

    def run_pil(self, values: list[Any], u: Uniforms) -> Sequence[Values]:
        return self.tone.run_row([column[0] for column in self.resize.run_pil(values, u)], u, np.empty)

    def apply(self, x: Array, u: Uniforms, allocate: Allocate) -> Array:
        if not self._is_faster(x):
            return self.tone.apply(self.resize.apply(x, u, np.empty), u, allocate)
        height, width = self.resize.target(x.shape[1], x.shape[2])
        out = allocate((len(x), x.shape[3], height, width), F32)
        small = self.tone.apply(x, u, np.empty).reshape(-1, *x.shape[1:3])
        if not native.enlarge(small, large := out.reshape(-1, height, width)):
            for plane, target in zip(small, large):
                opencv().resize(plane, (width, height), target)
        return out
