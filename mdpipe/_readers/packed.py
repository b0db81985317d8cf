"""Many byte strings in two buffers, which processes share; a list of them would be copied into each."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


class PackedStrings:
    def __init__(self, items: Iterable[bytes]) -> None:
        data, bounds = bytearray(), array("q", [0])
        for item in items:
            data += item
            bounds.append(len(data))
        self.data = np.frombuffer(data, np.uint8)
        self.bounds = np.frombuffer(bounds, np.int64)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def sizes(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.bounds[indices + 1] - self.bounds[indices]

    def take(self, indices: NDArray[np.int64]) -> list[bytes]:
        view = self.data.data
        spans = zip(self.bounds[indices].tolist(), self.bounds[indices + 1].tolist())
        return [view[start:end].tobytes() for start, end in spans]
