"""Accelerate's `prepare`, without its swap of the loader for torch's."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import IterableDataset

from mdpipe.torch._loader import DataLoader

_SAMPLING = ("batch_size", "sampler", "drop_last")


def prepare(accelerator: Any, *objects: Any, **options: Any) -> Any:
    """`accelerator.prepare(*objects, **options)`, after which each mdpipe `DataLoader` still does the work.

    Accelerate's sharding and device placement stay. The prepared loader also has `stats` and `explain`.
    """
    for each in objects:
        if issubclass(type(each), DataLoader):
            each._warns_of_accelerate = False
    result = accelerator.prepare(*objects, **options)
    for given, prepared in zip(objects, result if len(objects) > 1 else [result]):
        if issubclass(type(given), DataLoader):
            _put_back(given, getattr(prepared, "_loader", prepared))  # XLA wraps it once more
    return result


def _put_back(given: DataLoader[Any], prepared: Any) -> None:
    theirs = vars(prepared).get("base_dataloader")
    if theirs is None:
        raise TypeError(
            f"Accelerate's {type(prepared).__name__} has no base_dataloader, so it cannot run on mdpipe"
        )
    batches_given = theirs.batch_sampler is not None and theirs.batch_size is None
    left_out = {"shuffle", *(_SAMPLING if batches_given else ["batch_sampler"])}
    if isinstance(theirs.dataset, IterableDataset):
        left_out.add("sampler")
    names = [name for name in inspect.signature(DataLoader).parameters if name not in left_out]
    arguments = {name: getattr(theirs, name) for name in names}
    arguments.update(num_workers=given.num_workers, in_order=given.in_order)
    ours: DataLoader[Any] = DataLoader(**arguments)
    ours._warns_of_accelerate = False
    prepared.base_dataloader, prepared.dl_state_dict = ours, ours.state_dict()
