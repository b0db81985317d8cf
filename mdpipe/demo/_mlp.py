"""A network of two layers in NumPy. Its step is short, as a step on an accelerator is."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

_INPUTS, _HIDDEN, _CLASSES = 3 * 16 * 16, 128, 10
_PEAK_RATE, _MOMENTUM = 0.005, 0.9


def _features(images: NDArray[Any]) -> NDArray[Any]:
    """A grid of 16 by 16 pixels from each plane: the images were 32 by 32 before Resize."""
    return images[:, :, 7::14, 7::14].reshape(len(images), _INPUTS)


class Mlp:
    """Trained by SGD with momentum, at a rate that falls to zero over `total_steps`."""

    def __init__(self, total_steps: int) -> None:
        random = np.random.default_rng(0)
        self._parameters: list[NDArray[Any]] = [
            random.standard_normal((_INPUTS, _HIDDEN), np.float32) * 0.01,
            np.zeros(_HIDDEN, np.float32),
            random.standard_normal((_HIDDEN, _CLASSES), np.float32) * 0.1,
            np.zeros(_CLASSES, np.float32),
        ]
        self._velocities = [np.zeros_like(each) for each in self._parameters]
        self._steps_left = self._total_steps = total_steps

    def _forward(self, inputs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        first, first_bias, second, second_bias = self._parameters
        hidden = np.maximum(inputs @ first + first_bias, 0)
        return hidden, hidden @ second + second_bias

    def step(self, images: NDArray[Any], labels: NDArray[Any]) -> float:
        inputs, rows = _features(images), np.arange(len(labels))
        hidden, scores = self._forward(inputs)
        scores -= scores.max(1, keepdims=True)
        log_chances = scores - np.log(np.exp(scores).sum(1, keepdims=True))

        rate = _PEAK_RATE * min(1, len(labels) / 32) * self._steps_left / self._total_steps
        self._steps_left -= 1
        error = np.exp(log_chances)
        error[rows, labels] -= 1
        error *= rate / len(labels)
        hidden_error = (error @ self._parameters[2].T) * (hidden > 0)
        changes = (inputs.T @ hidden_error, hidden_error.sum(0), hidden.T @ error, error.sum(0))
        for parameter, velocity, change in zip(self._parameters, self._velocities, changes):
            velocity *= _MOMENTUM
            velocity += change
            parameter -= velocity
        return float(-log_chances[rows, labels].mean())

    def predict(self, images: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._forward(_features(images))[1].argmax(1))
