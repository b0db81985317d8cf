"""A DataLoader's position is right for any way that a dataset keeps its own, and at any moment."""

import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from loader_cases import Record, Rows, Shares, exact, values
from support import wait_until
from torch.utils import data

import mdpipe as ds
from mdpipe.torch import DataLoader

pytestmark = pytest.mark.slow

HERE, KEPT = {}, {"num_workers": 2, "persistent_workers": True}
both_places = pytest.mark.parametrize("place", [HERE, KEPT], ids=["here", "workers"])


def worker_id():
    return info.id if (info := data.get_worker_info()) else 0


def resumed(make, state):
    loader = make()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def stopped(loader, steps):
    batches = iter(loader)
    return [next(batches) for _ in range(steps)], loader.state_dict()


class Rewinds(data.IterableDataset):
    """Its own iterator, which has no cursor until it is opened."""

    def __iter__(self):
        self.cursor = [0]
        return self

    def __next__(self):
        if self.cursor[0] == 6:
            raise StopIteration
        self.cursor[0] += 1
        return 100 * worker_id() + self.cursor[0]


class Cursor(Rewinds):
    def state_dict(self):
        return {"at": self.cursor[0]}

    def load_state_dict(self, state):
        self.cursor[0] = state["at"]


class Pending(Cursor):
    """Its own iterator, which puts a loaded state to use when it is opened."""

    start = 0

    def __iter__(self):
        self.cursor, self.start = [self.start], 0
        return self

    def load_state_dict(self, state):
        self.start = state["at"]


class CountsEpochs(data.IterableDataset):
    def __init__(self):
        self.epoch = self.at = 0

    def __iter__(self):
        while self.at < 6:
            self.at += 1
            yield 1000 * self.epoch + 100 * worker_id() + self.at
        self.epoch, self.at = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class KeepsItsStart(data.IterableDataset):
    start = at = 0

    def __iter__(self):
        for at in range(self.start + 1, 7):
            self.at = at
            yield 100 * worker_id() + at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


def hugging_face():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": range(12)})
    return rows.to_iterable_dataset(num_shards=2)


@both_places
def test_a_dataset_that_is_its_own_iterator_gives_each_row_once(place):
    assert values(DataLoader(Rewinds(), 4, **place)) == values(data.DataLoader(Rewinds(), 4, **place))


@both_places
@pytest.mark.parametrize("dataset", [Rewinds, Cursor, Pending, CountsEpochs, KeepsItsStart, hugging_face])
def test_a_stream_resumes_inside_and_between_epochs_and_later_ones_are_whole(dataset, place):
    def make():
        return DataLoader(dataset(), 3, **place)

    loader, seen, saves = make(), [], []
    for epoch in range(2):
        batches = iter(loader)
        saves.append((epoch, len(seen), loader.state_dict()))
        for batch in batches:
            seen.append(exact(batch))
            saves.append((epoch, len(seen), loader.state_dict()))
        saves.append((epoch + 1, len(seen), loader.state_dict()))
    seen += map(exact, loader)
    theirs = data.DataLoader(dataset(), 3, **place)
    assert seen == [exact(batch) for _ in range(3) for batch in theirs]
    # With workers: after the first epoch, and after the second's first batch.
    for epoch, step, state in saves[5:8:2] if place else saves:
        loader = resumed(make, state)
        assert [exact(batch) for _ in range(epoch, 3) for batch in loader] == seen[step:], (epoch, step)


def test_a_worker_that_is_replaced_between_epochs_keeps_its_datasets_count():
    loader = DataLoader(CountsEpochs(), 6, num_workers=1, persistent_workers=True)
    assert values(loader) == [[1, 2, 3, 4, 5, 6]]
    os.kill(loader.stats().ops[0].pids[0], signal.SIGKILL)
    assert values(loader) == [list(range(1001, 1007))]


class Shuffles(data.IterableDataset):
    def __init__(self, generator, make=int):
        self.generator, self.make = generator, make

    def __iter__(self):
        return map(self.make, self.generator().sample(range(2000), 2000))


@pytest.mark.parametrize("place", [HERE, {"num_workers": 1}], ids=["here", "workers"])
@pytest.mark.parametrize("row", [int, lambda i: Record(torch.tensor(i), "")], ids=["ints", "records"])
def test_a_stream_that_does_not_repeat_itself_is_an_error(place, row):
    def make():
        return DataLoader(Shuffles(random.SystemRandom, row), 10, collate_fn=list, **place)

    loader = resumed(make, stopped(make(), 7)[1])
    with pytest.raises(ds.PipelineError, match="gave other rows when it was run again"):
        list(loader)


@pytest.mark.parametrize("place", [HERE, {"num_workers": 1}], ids=["here", "workers"])
def test_a_stream_that_draws_from_the_global_generators_resumes(place):
    def make():
        dataset = Shuffles(lambda: random, lambda i: (i, torch.rand(()).item(), np.random.randn()))
        return DataLoader(dataset, 500, collate_fn=lambda rows: (rows, torch.rand(()).item()), **place)

    loader = make()
    batches = iter(loader)
    for _ in range(3):
        next(batches), torch.rand(()), random.random(), np.random.rand()  # as a model's dropout would
    state, of_torch, of_numpy = loader.state_dict(), torch.get_rng_state(), np.random.get_state()
    rest = list(batches)
    torch.set_rng_state(of_torch)
    np.random.set_state(of_numpy)
    assert list(resumed(make, state)) == rest


@pytest.mark.parametrize("place", [HERE, {"num_workers": 1}], ids=["here", "workers"])
def test_a_state_has_the_samplers_epoch(place):
    def make():
        return DataLoader(Rows(), 2, sampler=data.DistributedSampler(Rows(), 2, 1), **place)

    loader = make()
    loader.sampler.set_epoch(4)
    whole, (_, state) = values(loader), stopped(loader, 2)
    assert values(resumed(make, state)) == whole[2:]
    assert values(loader) == whole
    later = resumed(make, loader.state_dict())
    later.sampler.set_epoch(5)
    assert values(later) != whole and later.sampler.epoch == 5


def test_a_sampler_that_does_not_repeat_itself_is_named(caplog):
    def make():
        return DataLoader(Rows(size=2000), 10, sampler=Shuffles(random.SystemRandom))

    iter(resumed(make, stopped(make(), 7)[1]))
    assert "Shuffles gives another order" in caplog.text


def test_a_stream_that_is_given_another_ranks_position_says_so(caplog):
    def make():
        return DataLoader(Rewinds(), 2)

    assert values(resumed(make, stopped(make(), 1)[1] | {"rank": 3})) == [[3, 4], [5, 6]]
    assert "position of rank 3" in caplog.text


class CountsReads(Rows):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.reads * 100 + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def shuffled(dataset, **place):
    return DataLoader(dataset, 2, True, generator=torch.Generator().manual_seed(1), **place)


@pytest.mark.parametrize(
    "make",
    [
        lambda: shuffled(CountsReads(size=6)),
        lambda: shuffled(Rows(size=4), num_workers=1),
        lambda: DataLoader(CountsEpochs(), 2),
        lambda: DataLoader(Rewinds(), 2),
        lambda: DataLoader(CountsEpochs(), 6, **KEPT),
    ],
)
def test_a_state_is_right_at_every_line_of_iter_and_next(make):
    """A signal's handler can run between any two lines, as a trace function does."""
    loader, seen, states, pid = make(), [], {}, os.getpid()

    def trace(frame, event, argument):
        name = frame.f_globals.get("__name__", "")
        if os.getpid() != pid or not name.startswith(("mdpipe.torch", __name__)):
            return None
        states.setdefault(json.dumps(loader.state_dict()), []).append((len(seen), frame.f_code.co_name))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for batch in loader:
            seen.append(batch.tolist())
    finally:
        sys.settrace(before)
    assert seen == values(make())
    following = values(loader)
    for text, moments in states.items():
        state = json.loads(text)
        rest = values(resumed(make, state))
        for step, name in moments:
            if step == len(seen) and state["position"] is None:
                assert rest == following
            else:  # a batch counts only from the moment that `next` returns it
                assert rest == seen[step:] or (name in ("publish", "__next__") and rest == seen[step + 1 :])
    assert len(states) > len(seen)


@pytest.mark.parametrize("place", [HERE, {"num_workers": 1}], ids=["here", "workers"])
@pytest.mark.parametrize("saver", ["thread", "signal"])
@pytest.mark.parametrize("kind", [Rows, Shares])
def test_saving_does_not_wait_for_a_blocked_next(kind, saver, place, tmp_path):
    def row(i):
        if i == 3:
            (tmp_path / "blocked").touch()
            wait_until((tmp_path / "saved").exists, timeout_s=60)
        return i

    def make():
        return DataLoader(kind(row, 6), 2, **place)

    def save(*_):
        states.append(loader.state_dict())
        (tmp_path / "saved").touch()

    def interrupt():
        wait_until((tmp_path / "blocked").exists, timeout_s=60)
        save() if saver == "thread" else signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    loader, states, thread = make(), [], threading.Thread(target=interrupt)
    # A second batch in the first one's task would hold that one up too.
    ds.config._settings = ds.config.Settings(chunk_units=1)
    batches = iter(loader)
    next(batches)
    before = signal.signal(signal.SIGUSR1, save)
    try:
        thread.start()
        rest = values(batches)
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)
    assert values(resumed(make, states[0])) == rest == [[2, 3], [4, 5]]


class Counts(Cursor):
    """Version 1 gave a dataset that is its own iterator its state before `iter`."""

    def __init__(self):
        self.cursor = [0]

    def __iter__(self):
        return self


class Draws(data.IterableDataset):
    def __iter__(self):
        return (random.random() for _ in range(7))


STORED = {
    "sampler": lambda: DataLoader(Rows(), 2, sampler=data.DistributedSampler(Rows(), 2, 1)),
    "draws": lambda: DataLoader(Rows(lambda _: torch.rand(()), 6), 2, num_workers=1),
    "replayed": lambda: DataLoader(Draws(), 2, num_workers=2),
    "stateful": lambda: DataLoader(CountsEpochs(), 2, **KEPT),
    "own iterator": lambda: DataLoader(Counts(), 2),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", STORED)
def test_a_stored_state_continues_its_stream(name, version):
    stored = json.loads(Path(__file__).with_name(f"loader_streams_v{version}.json").read_text())[name]
    assert stored["state"]["version"] == version
    assert values(resumed(STORED[name], stored["state"])) == stored["rest"] != []
