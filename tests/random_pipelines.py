"""Seeded random pipelines that between them use every op. Rows are one column `x` of whole numbers.

The states in tests/formats were saved from these pipelines, so what a seed builds must not change.
"""

import json
import random

import numpy as np
import pyarrow as pa
from support import plain

import mdpipe as ds

EPOCHS = 2


def _jitter(x):
    return x * 7 + np.random.randint(7) + random.randrange(7) + ds.rng().integers(7)


def _fragile(x):
    if int(np.sum(x)) % 13 == 5:
        raise ValueError("a bad row")
    return x


class _Items:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return np.arange(index % 4 + 1) + 10 * index + random.randrange(5)


class _Counter:
    def __init__(self):
        self.seen = 0

    def __call__(self, x):
        self.seen += 1
        return x + self.seen


class _Resumable:
    def __init__(self, size):
        self.size, self.at = size, 0

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield np.array([self.at, 3 * self.at])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class _Backwards:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size - 1, -1, -1))


def _source(chance, scale):
    size = chance.randint(1, 24) * scale

    def generate():
        for number in range(size):
            yield np.full(number % 3 + 1, number + np.random.randint(9))

    def table():
        whole = pa.table({"x": [[n, n + 1] for n in range(size)]})
        return pa.Table.from_batches(whole.to_batches(max_chunksize=5 * scale))

    shards = chance.choice([{}, {}, {"num_shards": 3, "shard_id": chance.randrange(3)}])
    return chance.choice(
        [
            lambda: ds.NumpySlicesDataset(np.arange(2 * size).reshape(size, 2), "x", **shards),
            lambda: ds.GeneratorDataset(_Items(size), "x", shuffle=chance.random() < 0.5, **shards),
            lambda: ds.GeneratorDataset(_Items(size), "x", sampler=_Backwards(size)),
            lambda: ds.GeneratorDataset(generate, "x", **shards),
            lambda: ds.GeneratorDataset(_Resumable(size), "x"),
            lambda: ds.ArrowDataset(
                table(), shuffle=chance.choice([False, ds.Shuffle.FILES, True]), **shards
            ),
        ]
    )()


def _flat(dataset):
    return dataset.map(lambda x: np.ravel(x) % 1000)


def _step(chance, dataset, scale, depth, bad_rows):
    def other():
        return _grow(chance, scale, depth - 1, bad_rows, chance.randint(0, 2))

    n, drop = chance.randint(2, 6), chance.random() < 0.5
    steps = [
        lambda: dataset.map(_jitter),
        lambda: dataset.map([ds.transforms.TypeCast(np.int32), _jitter, ds.transforms.TypeCast(np.int64)]),
        lambda: dataset.map(lambda xs: [x + len(xs) for x in xs], batched=True, group_size=n),
        lambda: dataset.filter(lambda x: np.sum(x) % n != 0),
        lambda: dataset.flat_map(lambda x: [x + k for k in range(int(np.sum(x)) % 3)]),
        lambda: dataset.shuffle(n * scale),
        lambda: dataset.shuffle(n),
        lambda: dataset.repeat(2),
        lambda: dataset.repeat().take(7 * n * scale),
        lambda: dataset.take(3 * n * scale),
        lambda: dataset.skip(n),
        lambda: dataset.rename("x", "y").project("y").rename("y", "x"),
        lambda: _flat(dataset.padded_batch(n, drop, pad_info={})),
        lambda: _flat(dataset.map(lambda x: np.resize(x, 2)).batch(n, drop)),
        lambda: _flat(dataset.padded_batch(lambda info: info.get_batch_num() % n + 1, drop, pad_info={})),
        lambda: _flat(dataset.bucket_batch_by_length("x", [2, 3], [n, 2, 3], drop_remainder=drop)),
        lambda: dataset.pack("x", n, drop),
    ]
    if bad_rows:
        steps += [lambda: dataset.map(_fragile)] * 4
    elif chance.random() < 0.3:
        steps += [lambda: dataset.map(_Counter(), stateful=True)] * (depth == 2)
    if depth:
        steps += [
            lambda: dataset + other(),
            lambda: ds.mix([dataset, other()], [n, 3]),
            lambda: dataset.zip(other().rename("x", "y")).map(lambda x, y: np.r_[x, y], ["x", "y"], "x"),
        ]
    return chance.choice(steps)()


def _grow(chance, scale, depth, bad_rows, steps):
    dataset = _source(chance, scale)
    for _ in range(steps):
        dataset = _step(chance, dataset, scale, depth, bad_rows)
    return dataset


def build(seed, scale=1, bad_rows=False):
    """A finite pipeline of some tens of rows times `scale`. With `bad_rows`, some of its maps fail."""
    chance = random.Random(seed)
    while True:
        dataset = _grow(chance, scale, 2, bad_rows, chance.randint(1, 5))
        cuts = [node for node in dataset._node.walk() if node.label in ("TakeOp", "ZipOp", "MixOp")]
        if not any(below.traits.stateful for cut in cuts for below in cut.walk()):  # which may be refused
            return dataset


def configure(seed):
    """Returns whether the pipeline may hold bad rows."""
    mode = ds.ErrorSamplesMode([1, 1, 2, 3][seed % 4])
    ds.config.set_seed(seed)
    ds.config.set_error_samples_mode(mode)
    ds.config.set_max_bad_row_share(1)
    return mode is not ds.ErrorSamplesMode.RETURN


def drain(iterator, states=None):
    """All that is left of the epochs, with None at each one's end, and the state before each item."""
    items = []
    while (state := iterator.state_dict())["epoch"] < EPOCHS:
        if states is not None:
            states.append(json.loads(json.dumps(state)))
        items.append(plain(next(iterator, None)))
    return items
