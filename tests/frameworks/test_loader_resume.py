"""A DataLoader that loads a state goes on exactly as the one that saved it."""

import json
import random
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from loader_cases import Rows, Shares, draws, exact, values
from support import debug_mode
from torch.utils import data

from mdpipe.torch import DataLoader

pytestmark = pytest.mark.slow


class Shuffled:
    """Draws from Python's global generator when it is opened."""

    def __iter__(self):
        return iter(random.sample(range(10), 10))


class Counting:
    """A sampler with a state, which it winds back at its end."""

    def __init__(self):
        self.at = self.epoch = 0

    def __len__(self):
        return 10

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield (self.at + self.epoch) % 10
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Seeking(data.IterableDataset):
    """A stream that knows its place."""

    def __init__(self):
        self.at = 0

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        while self.at < 5 + 3 * worker:
            self.at += 1
            yield 100 * worker + self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "shuffle": lambda **more: DataLoader(Rows(size=10), 3, True, **more),
    "generator": lambda **more: DataLoader(
        Rows(size=10), 3, True, generator=torch.Generator().manual_seed(1), **more
    ),
    "replacement": lambda **more: DataLoader(
        Rows(), 20, sampler=data.RandomSampler(Rows(), True, 70, torch.Generator().manual_seed(1)), **more
    ),
    "global random": lambda **more: DataLoader(Rows(), None, sampler=Shuffled(), **more),
    "stateful sampler": lambda **more: DataLoader(Rows(), 3, sampler=Counting(), **more),
    "stream": lambda **more: DataLoader(Shares(size=5), 2, **more),
    "stateful stream": lambda **more: DataLoader(Seeking(), 2, **more),
    "draws": lambda **more: DataLoader(Rows(draws, 10), 3, True, **more),
}


def check_resume(make, chosen=slice(None), **resumed_with):
    """A checkpoint holds the trainer's generators too, as it must for its dropout."""
    torch.manual_seed(0)
    loader, seen, saves = make(), [], []

    def save(epoch):
        saves.append(
            (epoch, len(seen), json.dumps(loader.state_dict()), torch.get_rng_state(), random.getstate())
        )

    for epoch in range(2):
        save(epoch)
        batches = iter(loader)
        save(epoch)
        for batch in batches:
            seen.append(exact(batch))
            save(epoch)
    seen += map(exact, loader)
    for epoch, step, state, torch_state, python_state in saves[chosen]:
        resumed = make(**resumed_with)
        resumed.load_state_dict(json.loads(state))
        assert json.dumps(resumed.state_dict()) == state
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        assert [exact(batch) for _ in range(epoch, 3) for batch in resumed] == seen[step:], (epoch, step)
    assert saves[chosen]


@pytest.mark.parametrize("name", list(LOADERS)[:-1])
def test_from_every_step_without_workers(name):
    check_resume(LOADERS[name])


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", [name for name in LOADERS if "stream" not in name])
def test_from_every_step_in_debug_mode(name, persistent):
    with debug_mode():
        check_resume(lambda: LOADERS[name](num_workers=2, persistent_workers=persistent))


def test_on_another_number_of_workers():
    check_resume(lambda num_workers=1: LOADERS["draws"](num_workers=num_workers), slice(9, 10), num_workers=3)


@pytest.mark.parametrize("name", ["stream", "stateful stream"])
def test_streams_go_on_in_the_middle_of_a_round(name):
    check_resume(lambda: LOADERS[name](num_workers=3, persistent_workers=True), slice(3, 13, 6))


def test_resuming_twice_and_without_the_trainers_generators():
    loader = LOADERS["draws"](num_workers=2)
    with debug_mode():
        batches = iter(loader)
        seen, state = [exact(next(batches))], loader.state_dict()
        whole = seen + [exact(batch) for batch in batches]
        for _ in range(3):
            loader = LOADERS["draws"](num_workers=2)
            loader.load_state_dict(state)
            before = torch.get_rng_state()
            seen.append(exact(next(iter(loader))))
            assert torch.equal(before, torch.get_rng_state())
            state = loader.state_dict()
    assert seen == whole


def test_consumed_rows_are_not_read_again():
    read = []
    loader = DataLoader(Rows(lambda i: read.append(i) or i, 9), 3)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert values(loader) == [[3, 4, 5], [6, 7, 8]]
    assert read == list(range(9))


def test_a_state_of_version_1_loads():
    loader = DataLoader(Rows(size=10), 3, True)
    loader.load_state_dict(json.loads(Path(__file__).with_name("loader_state_v1.json").read_text()))
    torch.manual_seed(0)
    assert values(loader) == values(data.DataLoader(Rows(size=10), 3, True))[2:]


def test_a_state_that_does_not_fit_is_refused():
    def state_of(loader):
        next(iter(loader))
        return loader.state_dict()

    state = state_of(DataLoader(Rows(), 3))
    for loader, bad, message in [
        (DataLoader(Rows(), 4), state, "batch_size was 3, not 4"),
        (DataLoader(Rows(size=5), 3), state, "length was 23, not 5"),
        (DataLoader(Rows(), 3), state | {"version": 3}, "version is 3"),
        (DataLoader(Rows(), 3), state | {"position": state["position"] | {"batches": 2}}, "damaged"),
        (DataLoader(Rows(), 3), {"_num_yielded": 1}, "not from"),
        (DataLoader(Shares(), num_workers=2), state_of(DataLoader(Shares())), "num_workers=2"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(bad)
