"""A plain training loop that reports as MindSpore's does."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mdpipe import config
from mdpipe._metrics.stats import Stats
from mdpipe._util.checks import check_bool, check_callable, check_int
from mdpipe.dataset._dataset import Dataset
from mdpipe.dataset._iterator import Iterator


@dataclass(frozen=True)
class EpochResult:
    """One epoch of `train`. The first epoch's times leave out the wait for its first batch."""

    epoch: int
    """Counted from 1, as it is printed."""
    steps: int
    loss: Any
    """What the last step returned."""
    epoch_ms: float
    step_ms: float


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    epochs: list[EpochResult]
    stats: Stats
    """The pipeline as it was at the end."""


def train(
    epochs: int, dataset: Dataset, step: Callable[..., Any], dataset_sink_mode: bool = True
) -> TrainResult:
    """Call `step(*columns)` on every batch, and print each epoch's last loss and its times.

    With `dataset_sink_mode=False`, AutoTune does nothing.
    """
    check_int("epochs", epochs, 1)
    check_callable("step", step)
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must be an mdpipe dataset, not {type(dataset).__name__}")
    settings = config._snapshot()
    if not check_bool("dataset_sink_mode", dataset_sink_mode):
        settings = replace(settings, autotune=False)
    results = []
    # Closed here, so that the tuner's final tree follows the last epoch's lines.
    with Iterator(dataset._node, settings, epochs, lambda names, row: row, closes_itself=False) as batches:
        for epoch in range(1, epochs + 1):
            steps, loss = 0, None
            began = ended = time.perf_counter()
            for columns in batches:
                if epoch == 1 and not steps:
                    began = time.perf_counter()
                loss = step(*columns)
                steps, ended = steps + 1, time.perf_counter()
            epoch_ms = (ended - began) * 1000
            results.append(EpochResult(epoch, steps, loss, epoch_ms, epoch_ms / max(steps, 1)))
            print(f"epoch: {epoch} step: {steps}, loss is {loss}")
            print(f"epoch time: {epoch_ms:.3f} ms, per step time: {results[-1].step_ms:.3f} ms", flush=True)
    return TrainResult(results, batches.stats())
