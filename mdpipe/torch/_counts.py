"""`num_workers`: its types, and what "auto" means for an iterable dataset."""

from __future__ import annotations

import sys
from itertools import islice
from typing import Any

from torch.utils.data import dataloader

from mdpipe import config
from mdpipe._plan.settings import MAX_WORKERS
from mdpipe._runtime import limits
from mdpipe._util.checks import check_int

_MAX_AUTO_STREAMS = 8  # each is a whole copy of the dataset, with its buffers


class Workers(int):
    """A loader's `num_workers`. Its type shows that a framework has copied the arguments from one of ours."""


class Auto(Workers):
    """`num_workers="auto"`, as a number for the frameworks that compare it with one, and copy it."""

    def __repr__(self) -> str:
        return "'auto'"

    def __eq__(self, other: object) -> bool:
        return other == "auto" if isinstance(other, str) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


UNSET = Workers(0)


def checked(value: Any) -> Workers:
    if isinstance(value, Workers):
        return value
    if isinstance(value, str):
        if value != "auto":
            raise ValueError(f'num_workers must be a number or "auto", not {value!r}')
        return Auto(config.get_num_parallel_workers())
    return Workers(check_int("num_workers", int(value) if isinstance(value, bool) else value, 0, MAX_WORKERS))


def _is_plain(dataset: Any, module: str, name: str) -> bool:
    """Whether it is of a library's class, and is read by that class's own code."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(dataset, cls) and type(dataset).__iter__ is cls.__iter__


def _webdataset_shards(dataset: Any) -> int | None:
    """A rank's shards, if they are a fixed list that goes straight to `split_by_worker`."""
    library = sys.modules["webdataset"]
    source, *stages = dataset.pipeline
    ranks = 1
    if stages and stages[0] in (library.split_by_node, library.single_node_only):
        ranks = dataloader._get_distributed_settings()[0]  # type: ignore[no-untyped-call,unused-ignore]
        del stages[0]
    splits = type(source) is library.SimpleShardList and stages[:1] == [library.split_by_worker]
    # `with_epoch` and `slice` limit each worker's rows, so more workers would give a longer epoch.
    counts = dataset.nsamples > 0 or any(getattr(stage, "f", None) is islice for stage in stages)
    return len(source) // ranks if splits and not counts else None


def shares(dataset: Any) -> int | None:
    """Among how many workers a dataset is known to share out its rows, or None if that is not known.

    A call of `get_worker_info` would prove nothing, since the dataset may only want a seed.
    """
    if (declared := getattr(dataset, "shards_by_worker", None)) is not None:
        return (
            _MAX_AUTO_STREAMS if declared is True else check_int("shards_by_worker", declared or 1, 1, 2**62)
        )
    if _is_plain(dataset, "datasets", "IterableDataset"):
        return int(dataset.n_shards)
    return _webdataset_shards(dataset) if _is_plain(dataset, "webdataset", "DataPipeline") else None


def auto_streams(dataset: Any) -> int:
    settings = config._snapshot()
    cores = limits.detect(settings.cpu_budget, settings.memory_budget, settings.local_ranks).cores
    return max(1, min(int(cores), shares(dataset) or 1, _MAX_AUTO_STREAMS))
