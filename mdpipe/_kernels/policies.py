"""Automatic augmentation: policies that draw a few changes for each image from a common set."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mdpipe._kernels import colour, levels
from mdpipe._kernels.crops import Colour
from mdpipe._kernels.step import Array, Uniforms
from mdpipe._kernels.warp import forward_map, inverse_map, warp_into, warp_masks

Change = tuple[str, float]  # a name, and an amount in degrees, pixels, bits or levels, or a factor

_MOVES = ("shear_x", "shear_y", "shift_x", "shift_y", "rotate")
_RECOLOURINGS: dict[str, Callable[[Array, float], Array]] = {
    "brightness": colour.brightness,
    "saturation": colour.saturation,
    "contrast": colour.contrast,
    "sharpness": colour.sharpness,
    "posterize": levels.posterize,
    "solarize": levels.solarize,
    "stretch": lambda image, _: levels.stretch(image),
    "equalize": lambda image, _: levels.equalize(image),
    "identity": lambda image, _: image,
    "invert": lambda image, _: levels.invert(image),
}
_FOURTEEN = (*_MOVES, *_RECOLOURINGS)[:14]  # a draw is an index into this, so the order is fixed

# The policies that Cubuk et al. (2019) found: 25 pairs of a change, its probability and its level out of 9.
_LEARNT = {
    "imagenet": """
        posterize 0.4 8, rotate 0.6 9;             solarize 0.6 5, stretch 0.6;
        equalize 0.8, equalize 0.6;                posterize 0.6 7, posterize 0.6 6;
        equalize 0.4, solarize 0.2 4;              equalize 0.4, rotate 0.8 8;
        solarize 0.6 3, equalize 0.6;              posterize 0.8 5, equalize 1.0;
        rotate 0.2 3, solarize 0.6 8;              equalize 0.6, posterize 0.4 6;
        rotate 0.8 8, saturation 0.4 0;            rotate 0.4 9, equalize 0.6;
        equalize 0.0, equalize 0.8;                invert 0.6, equalize 1.0;
        saturation 0.6 4, contrast 1.0 8;          rotate 0.8 8, saturation 1.0 2;
        saturation 0.8 8, solarize 0.8 7;          sharpness 0.4 7, invert 0.6;
        shear_x 0.6 5, equalize 1.0;               saturation 0.4 0, equalize 0.6;
        equalize 0.4, solarize 0.2 4;              solarize 0.6 5, stretch 0.6;
        invert 0.6, equalize 1.0;                  saturation 0.6 4, contrast 1.0 8;
        equalize 0.8, equalize 0.6;
    """,
    "cifar10": """
        invert 0.1, contrast 0.2 6;                rotate 0.7 2, shift_x 0.3 9;
        sharpness 0.8 1, sharpness 0.9 3;          shear_y 0.5 8, shift_y 0.7 9;
        stretch 0.5, equalize 0.9;                 shear_y 0.2 7, posterize 0.3 7;
        saturation 0.4 3, brightness 0.6 7;        sharpness 0.3 9, brightness 0.7 9;
        equalize 0.6, equalize 0.5;                contrast 0.6 7, sharpness 0.6 5;
        saturation 0.7 7, shift_x 0.5 8;           equalize 0.8, invert 0.1;
        shift_y 0.4 3, sharpness 0.2 6;            brightness 0.9 6, saturation 0.2 8;
        solarize 0.5 2, invert 0.0;                shift_y 0.9 9, shift_y 0.7 9;
        equalize 0.2, equalize 0.6;                saturation 0.9 9, equalize 0.6;
        stretch 0.8, solarize 0.2 8;               brightness 0.1 3, saturation 0.7 0;
        solarize 0.4 5, stretch 0.9;               stretch 0.9, solarize 0.8 3;
        shift_y 0.7 9, stretch 0.9;                equalize 0.3, stretch 0.4;
        equalize 0.2, stretch 0.6;
    """,
    "svhn": """
        shear_x 0.9 4, invert 0.2;                 shear_y 0.9 8, invert 0.7;
        equalize 0.6, solarize 0.6 6;              invert 0.9, equalize 0.6;
        equalize 0.6, rotate 0.9 3;                shear_x 0.9 4, stretch 0.8;
        shear_y 0.9 8, invert 0.4;                 shear_y 0.9 5, solarize 0.2 6;
        invert 0.9, stretch 0.8;                   equalize 0.6, rotate 0.9 3;
        shear_x 0.9 4, solarize 0.3 3;             shear_y 0.8 8, invert 0.7;
        equalize 0.9, shift_y 0.6 6;               invert 0.9, equalize 0.6;
        contrast 0.3 3, rotate 0.8 4;              invert 0.8, shift_y 0.0 2;
        shear_y 0.7 6, solarize 0.4 8;             invert 0.6, rotate 0.8 4;
        shear_y 0.3 7, shift_x 0.9 3;              shear_x 0.1 6, invert 0.6;
        solarize 0.7 2, shift_y 0.6 7;             shear_y 0.8 4, invert 0.8;
        shear_x 0.7 9, shift_y 0.8 3;              shear_y 0.8 5, stretch 0.7;
        shear_x 0.7 2, invert 0.1;
    """,
}


def _inverse(name: str, amount: float, height: int, width: int) -> Array:
    middle = (width - 1) / 2, (height - 1) / 2
    if name == "rotate":
        return inverse_map(middle, amount)
    pair = (amount, 0) if name.endswith("x") else (0, amount)
    return inverse_map(middle, shear=pair) if name.startswith("shear") else inverse_map(middle, shift=pair)


def _usual(name: str, strength: float, height: int, width: int, white: int) -> Change:
    """A change on AutoAugment's scale. `strength` is from -1 to 1, and at 0 solarizes from `white` up."""
    if name.startswith("shift"):
        return name, int(150 / 331 * strength * (width if name == "shift_x" else height))
    if name in _MOVES:
        return name, 30 * strength if name == "rotate" else math.degrees(0.3 * strength)
    if name == "posterize":
        return name, 8 - round(4 * abs(strength))
    return name, round(white * (1 - abs(strength)), 6) if name == "solarize" else 1 + 0.9 * strength


@dataclass
class Policy(colour.EachImage):
    method: str
    colour: Colour
    channels = (3,)

    def changes(self, drawn: list[float], height: int, width: int) -> list[Change]:
        raise NotImplementedError

    def change(self, image: Array, drawn: list[float]) -> Array:
        height, width = image.shape[:2]
        for name, amount in self.changes(drawn, height, width):
            if name in _MOVES:
                inverse = _inverse(name, amount, height, width)
                image = warp_into(image, np.empty_like(image), inverse, self.method, self.colour)
            else:
                image = _RECOLOURINGS[name](image, amount)
        return image

    def _inverses(self, height: int, width: int, u: Uniforms) -> list[Array]:
        changes = self.changes(u[0].tolist(), height, width)
        return [_inverse(name, amount, height, width) for name, amount in changes if name in _MOVES]

    def maps(self, height: int, width: int, u: Uniforms) -> list[Array]:
        """As `GeometricStep.maps`."""
        return [forward_map(inverse) for inverse in self._inverses(height, width, u)] or [np.eye(2, 3)]

    def move_masks(self, x: Array, u: Uniforms, fill: int) -> Array:
        """As `GeometricStep.move_masks`."""
        height, width = x.shape[1:3]
        for inverse in self._inverses(height, width, u):
            x = warp_masks(x, (height, width), inverse, fill)
        return x


@dataclass
class RandAugment(Policy):
    count: int
    strength: float  # from 0 to 1

    def __post_init__(self) -> None:
        self.draws = 2 * self.count

    def changes(self, drawn: list[float], height: int, width: int) -> list[Change]:
        found = []
        for choice, sign in zip(drawn[::2], drawn[1::2]):
            name, strength = _FOURTEEN[int(choice * 14)], self.strength if sign < 0.5 else -self.strength
            if name.startswith("shear"):  # here the strength gives a slope, and not an angle
                found.append((name, float(np.degrees(np.arctan(0.3 * strength)))))
            else:
                found.append(_usual(name, strength, height, width, 255))
        return found


@dataclass
class AutoAugment(Policy):
    policy: str
    draws = 5  # the pair, and for each of its changes whether and which way

    def __post_init__(self) -> None:
        self.pairs = [
            [(name, float(prob), int(level[0]) / 9 if level else 0) for name, prob, *level in changes]
            for changes in (map(str.split, pair.split(",")) for pair in _LEARNT[self.policy].split(";")[:-1])
        ]

    def changes(self, drawn: list[float], height: int, width: int) -> list[Change]:
        pair = self.pairs[int(drawn[0] * len(self.pairs))]
        return [
            _usual(name, strength if sign < 0.5 else -strength, height, width, 256)
            for (name, prob, strength), whether, sign in zip(pair, drawn[1::2], drawn[2::2])
            if whether < prob
        ]


@dataclass
class TrivialAugment(Policy):
    bins: int
    draws = 3  # which change, how strong, and which way

    def changes(self, drawn: list[float], height: int, width: int) -> list[Change]:
        name, strength = _FOURTEEN[int(drawn[0] * 14)], int(drawn[1] * self.bins) / (self.bins - 1)
        if name == "posterize":
            return [(name, 8 - int(6 * strength + 0.5))]
        if name == "solarize":
            return [(name, round(255 * (1 - strength), 6))]
        strength = strength if drawn[2] < 0.5 else -strength
        if name.startswith("shift"):
            return [(name, int(32 * strength))]
        if name in _MOVES:
            return [(name, 135 * strength if name == "rotate" else math.degrees(0.99 * strength))]
        return [(name, 1 + 0.99 * strength)]
