"""Accelerate, and the Trainer of transformers that is built on it, with the work and the position on mdpipe.

Accelerate builds a loader of torch's from the arguments of the one that it is given, and wraps it in one of
its own, which shards and places the batches. Here ours goes back inside that wrapper.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch.utils.data

from mdpipe.torch import _counts, _saved
from mdpipe.torch._generators import samplers_of
from mdpipe.torch._loader import DataLoader
from mdpipe.torch._positions import EpochSnapshot

_SAMPLING = ("batch_size", "sampler", "drop_last")
_OURS = ("num_workers", "in_order", "concurrency", "retries")  # Accelerate drops or changes these
_MODULE = "accelerate.data_loader"

_Trainer = TypeVar("_Trainer")


def prepare(accelerator: Any, *objects: Any, **options: Any) -> Any:
    """`accelerator.prepare(*objects, **options)`, after which each mdpipe `DataLoader` still does the work.

    Accelerate's sharding and device placement stay. The prepared loader also has `stats`, `explain`,
    `state_dict` and `load_state_dict`.
    """
    ours = [issubclass(type(each), DataLoader) for each in objects]
    for each, is_ours in zip(objects, ours):
        if is_ours:
            each._warns_of_accelerate = False
    config = accelerator.dataloader_config
    saves = config.use_stateful_dataloader
    if sum(ours) == sum(isinstance(each, torch.utils.data.DataLoader) for each in objects):
        config.use_stateful_dataloader = False  # torchdata's loader would start workers of its own
    try:
        result = accelerator.prepare(*objects, **options)
    finally:
        config.use_stateful_dataloader = saves
    for given, is_ours, prepared in zip(objects, ours, result if len(objects) > 1 else [result]):
        if is_ours:
            wrapper = _adopt(prepared, **{name: getattr(given, name) for name in _OURS})
            wrapper.use_stateful_dataloader = saves
    return result


def prepare_trainer(trainer: _Trainer, num_workers: int | Literal["auto"] | None = None) -> _Trainer:
    """Make a `transformers.Trainer` load its training, evaluation and test data on mdpipe, and return it.

    `num_workers` defaults to the trainer's `dataloader_num_workers`, or to "auto" where that is 0.
    """
    arguments = trainer.args  # type: ignore[attr-defined]
    workers = _counts.checked(
        arguments.dataloader_num_workers or "auto" if num_workers is None else num_workers
    )

    def on_mdpipe(get_loader: Callable[..., Any], once: bool) -> Callable[..., Any]:
        @functools.wraps(get_loader)
        def get(*arguments: Any, **options: Any) -> Any:
            loader = get_loader(*arguments, **options)
            if not isinstance(loader, DataLoader):
                _adopt(loader, num_workers=workers).closes = once
            return loader

        return get

    for name in ("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"):
        setattr(trainer, name, on_mdpipe(getattr(trainer, name), once=name != "get_train_dataloader"))
    return trainer


def _is_skipping(sampler: Any) -> bool:
    return isinstance(sampler, sys.modules[_MODULE].SkipBatchSampler)


class _Skipping(DataLoader[Any]):
    """What `skip_first_batches` asks for. Batches keep their numbers, for their draws and for states."""

    def _unwrapped(self) -> tuple[Any, int]:
        sampler, skipped = super()._index_sampler, 0
        while _is_skipping(sampler):
            sampler, skipped = sampler.batch_sampler, skipped + sampler.skip_batches
        return sampler, skipped

    @property
    def _index_sampler(self) -> Any:
        return self._unwrapped()[0]

    @property
    def _skipped(self) -> int:  # type: ignore[override]
        return self._unwrapped()[1]

    def __len__(self) -> int:
        return super().__len__() - self._skipped


def _like(theirs: Any, **changes: Any) -> DataLoader[Any]:
    batches_given = theirs.batch_sampler is not None and theirs.batch_size is None
    left_out = {"shuffle", *(_SAMPLING if batches_given else ["batch_sampler"])}
    if isinstance(theirs.dataset, torch.utils.data.IterableDataset):
        left_out.add("sampler")
    names = [name for name in inspect.signature(DataLoader).parameters if name not in left_out]
    arguments = {name: getattr(theirs, name) for name in names if hasattr(theirs, name)} | changes
    if not arguments["num_workers"]:
        arguments.update(prefetch_factor=None, persistent_workers=False, multiprocessing_context=None)
    skips = _is_skipping(theirs.batch_sampler) or _is_skipping(theirs.sampler)
    ours: DataLoader[Any] = (_Skipping if skips else DataLoader)(**arguments)
    ours._warns_of_accelerate = False
    return ours


class _Prepared:
    """Replaces the state of Accelerate's wrapper, which would count batches read ahead as delivered."""

    base_dataloader: DataLoader[Any]
    use_stateful_dataloader: bool
    end_of_dataloader: bool
    iteration = 0  # Accelerate's count of epochs, which it gives to the sampler and the dataset
    closes = False  # after one epoch: it was made for no more, and Accelerate may never drop it
    _before_reading: EpochSnapshot | None = None
    _at: tuple[EpochSnapshot, int] | dict[str, Any] | None = (
        None  # after the last batch given, with `iteration`
    )

    def __iter__(self) -> Iterator[Any]:
        self._at = self.state_dict()
        try:
            for batch in super().__iter__():  # type: ignore[misc]
                self._publish()
                yield batch
            self._at = self._snapshot()._replace(finished=True), self.iteration
            self._share()
        finally:
            if self.closes and not self.base_dataloader.persistent_workers:
                self.base_dataloader.close()

    def _snapshot(self) -> EpochSnapshot:
        assert self.base_dataloader._progress is not None
        return self.base_dataloader._progress.snapshot

    def _update_state_dict(self) -> None:
        """Accelerate calls this before it reads ahead; its dispatcher, before each of several batches."""
        if not self._dispatches():
            self._before_reading = self._snapshot()

    def _fetch_batches(self, iterator: Any) -> Any:
        self._before_reading = self._snapshot()
        return super()._fetch_batches(iterator)  # type: ignore[misc]

    def _dispatches(self) -> bool:
        return isinstance(self, sys.modules[_MODULE].DataLoaderDispatcher)

    def _publish(self) -> None:
        if self.end_of_dataloader:  # as with torchdata, this state begins the next epoch
            self._at = self._snapshot()._replace(finished=True), self.iteration + 1
        elif self._before_reading is not None:
            self._at = self._before_reading, self.iteration
        self._share()

    def _share(self) -> None:
        """Only the dispatcher's first rank reads, and `save_state` has every rank write to the same file."""
        if self.use_stateful_dataloader and self._dispatches():
            (self._at,) = sys.modules[_MODULE].broadcast_object_list([self.state_dict()])

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)  # type: ignore[misc]
        for sampler in samplers_of(self.base_dataloader) if self.base_dataloader._skipped else ():
            if hasattr(sampler, "set_epoch"):  # Accelerate does not look through its skipping sampler
                sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        at = self._at
        if isinstance(at, dict):
            return copy.deepcopy(at)
        if at is None:
            return self.base_dataloader.state_dict() | {"iteration": self.iteration}
        return _saved.write(self.base_dataloader, at[0]) | {"iteration": at[1]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.base_dataloader.load_state_dict(state_dict)
        if self._dispatches() and self.state.process_index:  # type: ignore[attr-defined]
            self.base_dataloader.load_state_dict({})  # it reads nothing
        self.iteration = state_dict.get("iteration", self.iteration)
        self._at = copy.deepcopy(dict(state_dict)) or None


@functools.cache
def _with_positions(wrapper: type) -> type:
    return type(wrapper.__name__, (_Prepared, wrapper), {"__module__": __name__})


def _adopt(prepared: Any, **changes: Any) -> Any:
    """Put a loader of ours inside Accelerate's wrapper, and return that wrapper."""
    wrapper = getattr(prepared, "_loader", prepared)  # XLA wraps it once more
    theirs = vars(wrapper).get("base_dataloader")
    if theirs is None:
        raise TypeError(
            f"{type(wrapper).__name__} is not a loader that Accelerate made, so it cannot run on mdpipe"
        )
    wrapper.base_dataloader = _like(theirs, **changes)
    kind: Any = type(wrapper)
    # The wrapper hides `__class__` behind a property, so that it passes for the loader inside it.
    vars(object)["__class__"].__set__(wrapper, _with_positions(kind))
    return wrapper


def keep_skipping_on_mdpipe() -> None:
    """Make `skip_first_batches` give one of our loaders for one of ours. Other loaders are not affected.

    It is a plain function that names the classes that it builds and has no hook, so those are wrapped.
    """
    module: Any = sys.modules.get(_MODULE)
    if not hasattr(module, "skip_first_batches") or not hasattr(module, "DataLoaderAdapter"):
        return
    if module.DataLoader is not torch.utils.data.DataLoader:
        return

    def was_ours(options: Mapping[str, Any]) -> bool:
        samplers = options.get("sampler"), options.get("batch_sampler")
        skips = "skip_batches" in options or any(map(_is_skipping, samplers))
        return skips and isinstance(options.get("num_workers"), _counts.Workers)

    def build(*arguments: Any, **options: Any) -> Any:
        theirs = torch.utils.data.DataLoader(*arguments, **options)
        if was_ours(options):
            return _like(theirs)
        if isinstance(theirs.num_workers, _counts.Workers):
            theirs.num_workers = int(theirs.num_workers)
        return theirs

    def adopting(init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(init)
        def wrapped(self: Any, *arguments: Any, **options: Any) -> None:
            init(self, *arguments, **options)
            if was_ours(options):
                _adopt(self, num_workers=options["num_workers"]).closes = True

        return wrapped

    module.DataLoader = build
    for wrapper in (module.DataLoaderShard, module.DataLoaderDispatcher, module.SkipDataLoader):
        wrapper.__init__ = adopting(wrapper.__init__)
