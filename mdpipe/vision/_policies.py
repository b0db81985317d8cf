"""Transforms that choose their own changes for each image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mdpipe._kernels import Transform, policies
from mdpipe._kernels.step import Array, Uniforms
from mdpipe._kernels.transform import Operation
from mdpipe._util.checks import check_callable, check_int, check_number
from mdpipe.transforms.transforms import _Branching
from mdpipe.vision import _checks as checks
from mdpipe.vision.utils import AutoAugmentPolicy, Inter


def _warping(interpolation: Inter, fill_value: int | Sequence[int]) -> tuple[str, tuple[int, ...]]:
    method = checks.check_warp_filter("interpolation", interpolation)
    return method, checks.check_colour("fill_value", fill_value)


class RandAugment(Transform):
    """Apply `num_ops` changes, drawn from fourteen, at `magnitude` out of `num_magnitude_bins - 1`."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Inter = Inter.NEAREST,
        fill_value: int | Sequence[int] = 0,
    ) -> None:
        strongest = check_int("num_magnitude_bins", num_magnitude_bins, 2, checks.MAX_SIZE) - 1
        self._step = policies.RandAugment(
            *_warping(interpolation, fill_value),
            check_int("num_ops", num_ops, 0, checks.MAX_REPEATS),
            check_int("magnitude", magnitude, 0, strongest) / strongest,
        )


class AutoAugment(Transform):
    """Apply one of the 25 pairs of changes that were learnt on ImageNet, CIFAR-10 or SVHN."""

    def __init__(
        self,
        policy: AutoAugmentPolicy = AutoAugmentPolicy.IMAGENET,
        interpolation: Inter = Inter.NEAREST,
        fill_value: int | Sequence[int] = 0,
    ) -> None:
        name = checks.check_option("policy", policy, AutoAugmentPolicy).value
        self._step = policies.AutoAugment(*_warping(interpolation, fill_value), name)


class TrivialAugmentWide(Transform):
    """Apply one change, drawn from fourteen, at one of `num_magnitude_bins` strengths."""

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Inter = Inter.NEAREST,
        fill_value: int | Sequence[int] = 0,
    ) -> None:
        bins = check_int("num_magnitude_bins", num_magnitude_bins, 2, checks.MAX_SIZE)
        self._step = policies.TrivialAugment(*_warping(interpolation, fill_value), bins)


class RandomSelectSubpolicy(_Branching):
    """Pick one list of (transform, probability) pairs, and apply each transform with its probability."""

    def __init__(self, policy: Sequence[Sequence[tuple[Operation, float]]]) -> None:
        lists = [_check_list(f"policy[{n}]", each) for n, each in enumerate(_check_list("policy", policy))]
        longest = max(map(len, lists))
        self._draws = 1 + longest
        self._numbers = np.full((len(lists), longest), -1)
        self._probs = np.zeros((len(lists), longest))
        members: list[Operation] = []
        for row, pairs in enumerate(lists):
            for place, pair in enumerate(pairs):
                name = f"policy[{row}][{place}]"
                if not isinstance(pair, list | tuple) or len(pair) != 2:
                    raise ValueError(f"{name} must be (transform, probability), not {pair!r}")
                check_callable(f"the transform of {name}", pair[0])
                self._probs[row, place] = check_number(f"the probability of {name}", pair[1], 0, 1)
                self._numbers[row, place] = len(members)
                members.append(pair[0])
        super().__init__(members)

    def _pick(self, u: Uniforms) -> Array:
        rows = (u[:, 0] * len(self._numbers)).astype(np.intp)
        return np.where(u[:, 1:] < self._probs[rows], self._numbers[rows], -1)


def _check_list(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, not {value!r}")
    if not value:
        raise ValueError(f"{name} must not be empty")
    return value
