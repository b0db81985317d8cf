"""Replaces neighbouring steps by one that does less work."""

from __future__ import annotations

from mdpipe._ops.kernels.step import Step
from mdpipe._ops.kernels.tone import Pointwise, Tone


def fuse(steps: list[Step]) -> list[tuple[int, Step]]:
    """Each step comes back with its place among the originals, so fusing changes no draw."""
    fused: list[tuple[int, Step]] = []
    for place, step in enumerate(steps):
        before = fused[-1][1] if fused else None
        if isinstance(step, Pointwise) and isinstance(before, Tone) and before.accepts(step):
            fused[-1] = (place, Tone([*before.parts, step]))
        elif isinstance(step, Pointwise) and step.starts_tone:
            fused.append((place, Tone([step])))
        else:
            fused.append((place, step))
    return fused
