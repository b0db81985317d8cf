"""What a DataLoader does with its dataset, in a worker or in the trainer."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, default_collate


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


@dataclass(frozen=True, eq=False)
class Recipe:
    """A loader's arguments, as its workers need them."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    batch_size: int
    drop_last: bool
    worker_init_fn: Callable[[int], None] | None

    @property
    def streams(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def stacks(self) -> bool:
        return self.batched and self.collate_fn is default_collate

    def user_code(self) -> list[Any]:
        return [self.dataset, self.collate_fn, self.worker_init_fn]


@dataclass
class Bookmark:
    """How far one copy of an iterable dataset has been delivered."""

    batches: int = 0
    state: Any = None  # the dataset's own, if it has one: pickled, when it comes from a worker
    ended: bool = False


class Stream:
    """One pass over an iterable dataset, in batches that are not yet collated."""

    def __init__(self, recipe: Recipe, state: dict[str, Any] | None = None) -> None:
        self.ended = False
        self.samples = 0
        self._recipe = recipe
        state = state or {}
        if "dataset" in state:
            recipe.dataset.load_state_dict(state["dataset"])
        self._items: Any = iter(recipe.dataset)
        if "iterator" in state:
            self._items.load_state_dict(state["iterator"])
        holders = {"dataset": recipe.dataset} | (
            {} if self._items is recipe.dataset else {"iterator": self._items}
        )
        self._holders = {name: holder for name, holder in holders.items() if has_state(holder)}

    def state(self) -> dict[str, Any] | None:
        return {name: copy.deepcopy(holder.state_dict()) for name, holder in self._holders.items()} or None

    def next(self, keep: Callable[[Any], Any] = lambda sample: sample) -> list[Any] | None:
        """A batch's samples, or None at the end."""
        size, samples = self._recipe.batch_size, []
        for sample in islice(self._items, 0 if self.ended else size):
            samples.append(keep(sample))
            self.samples += 1
        self.ended = len(samples) < size
        return None if not samples or (self.ended and self._recipe.drop_last) else samples

    def skip(self, batches: int, keep: Callable[[Any], Any] = lambda sample: sample) -> list[Any] | None:
        """Pass over batches that were delivered, or whose errors were. Returns the last."""
        samples = None
        for _ in range(batches):
            try:
                samples = self.next(keep)
            except Exception:
                samples = None
                continue
            if samples is None:
                raise RuntimeError(
                    f"the dataset ended before the {batches} batches that it gave before, so its place "
                    "cannot be found; give it state_dict and load_state_dict"
                )
        return samples
