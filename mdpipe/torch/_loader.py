"""The stand-in for torch's DataLoader."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from logging import INFO, WARNING
from typing import Any, Literal, TypeVar

import torch.utils.data

from mdpipe import config
from mdpipe._metrics.stats import Stats
from mdpipe._plan.checks import check_int
from mdpipe._plan.graph import MAX_WORKERS
from mdpipe._runtime.log import log
from mdpipe.torch import _saved
from mdpipe.torch._epochs import InProcess, Pooled, Progress
from mdpipe.torch._pools import Auto, Pools, auto_streams

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """`torch.utils.data.DataLoader`, on mdpipe's pools and rings. Every argument means what it does there.

    `num_workers="auto"` lets AutoTune size the pool; a number is kept unless AutoTune is enabled, and 0
    always reads in this process. Its processes end on `close`, or when it and its iterators are dropped.
    """

    __module__ = "mdpipe.torch"
    _iterator: Any

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, _workers(num_workers), collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        self._kept: list[Pools] = []
        self._progress: Progress | None = None
        self._loaded: dict[str, Any] | None = None
        self._spent = False  # the loaded epoch has nothing left, and its caller means to begin the next
        self._streams: int | None = None  # the pool that an iterable dataset was last given
        self._warns_of_accelerate = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _workers(value) if name == "num_workers" else value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": [], "_progress": None, "_iterator": None}

    def check_worker_number_rationality(self) -> None:
        """More workers than cores suit a dataset that waits; `explain` tells when they do not."""

    def __iter__(self) -> Any:
        if self._spent:
            self._spent = False
            for _ in self:
                pass
        loaded, workers = self._loaded, self._pool_size()
        if self.persistent_workers and isinstance(self._iterator, Pooled) and loaded is None:
            epoch: InProcess | Pooled = self._iterator
            epoch._reset(self)
        else:
            resumed = None if loaded is None else _saved.restore(self, loaded)
            epoch = Pooled(self, workers, resumed) if workers else InProcess(self, resumed)
            self._iterator = epoch if self.persistent_workers else None
        self._progress, self._loaded = epoch.progress, None
        return epoch

    def _pool_size(self) -> int:
        workers, auto = int(self.num_workers), isinstance(self.num_workers, Auto)
        if not workers and self.timeout:
            raise ValueError("timeout needs num_workers > 0")
        if not workers or not isinstance(self.dataset, torch.utils.data.IterableDataset):
            return workers
        if config.get_debug_mode():
            return 0
        if auto:
            code = [self.dataset, self.worker_init_fn]
            workers = _saved.streams(self._loaded) or self._streams or auto_streams(code)
        if workers != self._streams and (auto or config.get_enable_autotune()):
            why = (
                "each worker reads the share that its id gives it, so another number would change the data"
                if workers > 1 or not auto
                else "no sign of sharding by worker was found, and then each worker would give every row"
            )
            name = type(self.dataset).__name__
            log(INFO, f"The iterable dataset {name} keeps a fixed pool of {workers}: {why}", final=True)
        self._streams = workers
        return workers

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest iterator delivered.

        It is JSON-serialisable if the states of the dataset and the sampler, where they have any, are.
        """
        return copy.deepcopy(self._loaded) or _saved.write(self, self._progress)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter` go on from a saved position; after a finished epoch, it begins the next."""
        self._loaded = _saved.check(self, state_dict)
        # Lightning counts batches and never reads an epoch's end. Resumed, it would lose a whole epoch.
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        self._spent = caller in ("lightning", "pytorch_lightning") and _saved.is_spent(self, self._loaded)

    def stats(self) -> Stats:
        """A snapshot of the pool and its ring; after `close`, the last one. Without workers it has no ops."""
        if self._kept:
            return self._kept[0].iterator.stats()
        return Stats((), steps=self._progress.position.steps if self._progress else 0)

    def explain(self) -> str:
        """What a batch costs, and a verdict on what limits the loader."""
        if self._kept:
            return self._kept[0].iterator.explain()
        return "The loader has not run." if self.num_workers else "With num_workers=0 nothing is measured."

    def close(self) -> None:
        """End the workers and free their memory now. Batches that you hold stay valid, as does the loader."""
        for pools in self._kept:
            pools.close()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it builds a loader of torch's from this one's attributes."""
        if self._warns_of_accelerate and self.num_workers:
            self._warns_of_accelerate = False
            log(
                WARNING,
                f"Accelerate replaces this loader by torch's own, with {int(self.num_workers)} workers. "
                "To stay on mdpipe, call mdpipe.torch.prepare(accelerator, ...) for accelerator.prepare(...)",
            )
        return False


def _workers(value: Any) -> int:
    if isinstance(value, Auto):
        return value
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f'num_workers must be a number or "auto", not {value!r}')
        return Auto(config.get_num_parallel_workers())
    return check_int("num_workers", int(value) if isinstance(value, bool) else value, 0, MAX_WORKERS)
