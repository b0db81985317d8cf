"""A small ResNet in PyTorch, on a GPU where there is one."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(features) + self.shortcut(features))


class ResNet:
    """Three residual blocks after a stem that takes 224 pixels down to 28."""

    def __init__(self, total_steps: int) -> None:
        torch.manual_seed(0)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        stem = [nn.AvgPool2d(4), _convolution(3, 16, 3, 2), nn.ReLU()]
        blocks = [_Block(16, 16), _Block(16, 32), _Block(32, 64)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
        self._network = nn.Sequential(*stem, *blocks, *head).to(self._device)
        self._optimizer = torch.optim.AdamW(self._network.parameters(), lr=0.005)
        self._schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self._optimizer, total_steps)

    def step(self, images: NDArray[Any], labels: NDArray[Any]) -> float:
        scores = self._network.train()(torch.from_numpy(images).to(self._device))
        loss = nn.functional.cross_entropy(scores, torch.from_numpy(labels).to(self._device, torch.int64))
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._schedule.step()
        return float(loss.detach())

    def predict(self, images: NDArray[Any]) -> NDArray[Any]:
        with torch.no_grad():
            scores = self._network.eval()(torch.from_numpy(images).to(self._device))
        return np.asarray(scores.argmax(1).cpu().numpy())
