"""The same arguments give the same batches as torch's own DataLoader: structure, dtypes, values, order."""

import collections
import inspect

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from loader_cases import ManyAtOnce, Point, Record, Rows, Shares, Whole, draws, exact, image
from torch.utils import data

from mdpipe.torch import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def everything(i):
    return {
        "image": image(i),
        "turned": image(i).permute(2, 0, 1),
        "array": np.full((100, 100), i, np.int16),
        "half": image(i).bfloat16(),
        "mask": image(i) > 5000,
        "point": Point(torch.tensor([i, -i]), f"point {i}"),
        "nested": [i, (i / 2, np.float32(i)), collections.OrderedDict(flag=i % 2 == 0, raw=b"\0%d" % i)],
        "empty": torch.zeros(0, 4),
        "text": "é" * i + "\0",
    }


def as_record(samples):
    return Record(data.default_collate([each.image for each in samples]), "+".join(s.name for s in samples))


def oddities(samples):
    stacked = torch.stack([image(i) for i in samples])
    return (
        stacked.to(memory_format=torch.channels_last),
        stacked[:, :, ::2],
        stacked.numpy().copy().T,
        stacked.to(torch.float8_e5m2),
        torch.eye(3).to_sparse() * samples[0],
        torch.ones(2, requires_grad=True),
        torch.tensor(samples[0]).expand(4, 4),
        None,
        set(samples),
    )


def shift_by_worker(worker):
    info, seed = data.get_worker_info(), torch.initial_seed()
    info.dataset.make = lambda i: (i, worker, info.id, info.num_workers, info.seed, seed)


class Reused:
    """A batch sampler that fills one list again and again."""

    def __iter__(self):
        batch = []
        for start in range(4):
            batch[:] = range(start, 2 * start + 1)
            yield batch


class Tagged(torch.Tensor):
    pass


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


CASES = {
    "defaults": lambda: (Rows(size=5), {}),
    "every type": lambda: (Rows(everything, 11), {"batch_size": 4}),
    "every type, unbatched": lambda: (Rows(everything, 3), {"batch_size": None}),
    "named tuples": lambda: (Rows(lambda i: Point(image(i), str(i))), {"batch_size": 5, "drop_last": True}),
    "strings": lambda: (Rows(str), {"batch_size": 4, "shuffle": True}),
    "dataclasses": lambda: (
        Rows(lambda i: Record(image(i), str(i))),
        {"batch_size": 4, "collate_fn": as_record},
    ),
    "dataclasses, unbatched": lambda: (Rows(lambda i: Record(image(i), "x"), 3), {"batch_size": None}),
    "odd tensors": lambda: (Rows(size=7), {"batch_size": 4, "collate_fn": oddities}),
    "tensor subclass": lambda: (Rows(lambda i: image(i).as_subclass(Tagged), 5), {"batch_size": 3}),
    "generator": lambda: (Rows(), {"batch_size": 3, "shuffle": True, "generator": seeded()}),
    "weighted": lambda: (Rows(), {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(23), 30)}),
    "distributed": lambda: (Rows(), {"batch_size": 2, "sampler": data.DistributedSampler(Rows(), 3, 1)}),
    "batch sampler": lambda: (Rows(image), {"batch_sampler": [[3, 1], [0], np.array([5, 5, 2])]}),
    "keys": lambda: ({"a": 1, (2, 3): 4}, {"batch_size": 2, "sampler": ["a", (2, 3), "a"]}),
    "index lists": lambda: (
        data.TensorDataset(torch.arange(9), torch.arange(9.0)),
        {"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(range(9)), 4, False)},
    ),
    "__getitems__": lambda: (ManyAtOnce(image), {"batch_size": 6, "shuffle": True}),
    "subset": lambda: (data.Subset(Rows(image), [4, 2, 9, 7]), {"batch_size": 3, "prefetch_factor": 1}),
    "empty": lambda: (Rows(size=0), {"batch_size": 3}),
    "many small batches": lambda: (Rows(size=600), {"batch_size": 2, "shuffle": True, "timeout": 60}),
    "stream": lambda: (Shares(everything, 3), {"batch_size": 4}),
    "stream, drop_last": lambda: (Shares(), {"batch_size": 4, "drop_last": True}),
    "stream, unbatched": lambda: (Shares(lambda i: np.arange(i), 200), {"batch_size": None}),
    "stream, not sharded": lambda: (Whole(), {"batch_size": 3, "collate_fn": tuple}),
    "stream, worker_init_fn": lambda: (Shares(), {"batch_size": 2, "worker_init_fn": shift_by_worker}),
    "datapipe": lambda: (
        data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter(),
        {"batch_size": 3},
    ),
}


def run(loader_class, case, workers, persistent, epochs=2):
    torch.manual_seed(0)
    dataset, arguments = case()
    if not workers:
        arguments = {k: v for k, v in arguments.items() if k not in ("prefetch_factor", "timeout")}
    loader = loader_class(dataset, num_workers=workers, persistent_workers=persistent, **arguments)
    seen = []
    for epoch in range(epochs):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        seen.append([exact(batch) for batch in loader])
    try:
        length = len(loader)
    except TypeError:
        length = None
    return seen, length, torch.rand(()).item()  # the last shows that as much was drawn from torch's generator


@pytest.mark.parametrize("name", CASES)
def test_without_workers(name):
    assert run(DataLoader, CASES[name], 0, False) == run(data.DataLoader, CASES[name], 0, False)


@pytest.mark.parametrize("name", CASES)
def test_with_workers(name):
    number = list(CASES).index(name)
    workers, persistent = 1 + (number + 1) % 3, number % 2 == 1
    ours = run(DataLoader, CASES[name], workers, persistent)
    assert ours == run(data.DataLoader, CASES[name], workers, persistent)
    assert name == "empty" or all(ours[0])


@pytest.mark.parametrize("name", ["generator", "strings", "stream, drop_last"])
def test_the_other_lifetime_of_workers(name):
    persistent = list(CASES).index(name) % 2 == 0
    assert run(DataLoader, CASES[name], 3, persistent, 3) == run(
        data.DataLoader, CASES[name], 3, persistent, 3
    )


def test_auto_gives_torchs_batches():
    assert run(DataLoader, CASES["generator"], "auto", False) == run(
        data.DataLoader, CASES["generator"], 2, False
    )


def test_a_stream_draws_what_it_does_under_torch():
    def case():
        return Shares(draws), {"batch_size": 3}

    assert run(DataLoader, case, 2, False) == run(data.DataLoader, case, 2, False)


def test_a_batch_sampler_may_reuse_its_list():
    def case():
        return Rows(), {"batch_sampler": Reused()}

    assert run(DataLoader, case, 2, False, 1) == run(data.DataLoader, case, 0, False, 1)


def test_spawned_workers_take_closures():
    def case(**more):
        return Rows(lambda i: Point(image(i), str(i))), {"batch_size": 5, "shuffle": True, **more}

    ours = run(DataLoader, lambda: case(multiprocessing_context="spawn"), 2, False)
    assert ours == run(data.DataLoader, case, 2, False)


def test_channels_last_stays_so():
    (batch,) = DataLoader(Rows(size=4), 4, num_workers=1, collate_fn=oddities)
    assert batch[0].is_contiguous(memory_format=torch.channels_last)


def test_the_signature_is_torchs():
    def described(loader_class):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(loader_class.__init__).parameters.values()
        ]

    keyword = inspect.Parameter.KEYWORD_ONLY
    ours = [("concurrency", keyword, None), ("retries", keyword, 0)]
    assert described(DataLoader) == described(data.DataLoader) + ours


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"num_workers": "many"},
        {"timeout": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"num_workers": 1, "multiprocessing_context": "teleport"},
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        DataLoader(Rows(), **arguments)
