"""Pipelines that draw, with answers and states that the first release recorded.

To record: run this file with that release on the path. Only its public API is used.
"""

import json
import random
from pathlib import Path

import numpy as np

import mdpipe as ds

SAMPLE = Path(__file__).parent / "formats" / "draws_v1.json"
SHARED = np.random.default_rng()


def numbers(count):
    return ds.NumpySlicesDataset(np.arange(count), "x", shuffle=True)


def everything(x):
    return np.array([x, random.random(), np.random.rand(), ds.rng().random(), SHARED.random()])


class Holder:
    def __init__(self):
        self.nested = {"generators": [np.random.default_rng(), np.random.RandomState(), random.Random()]}
        self.behind = [0] * 300 + [random.Random()]  # nearer than those above, but not found by that release

    def __call__(self, x):
        return np.append(x, [generator.random() for generator in self.nested["generators"]])

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self(everything(index))


def generate():
    for number in range(41):
        yield np.array([number, random.random(), np.random.rand(), ds.rng().random()])


def seldom(x):
    return np.float64(random.random() if x % 97 == 3 else x)


def restores(x):
    state = np.random.get_state()
    value = np.random.rand() if x % 89 == 5 else x
    np.random.set_state(state)
    return np.float64(value)


def image(x):
    return np.random.randint(255, size=(4 + x % 3, 5, 3), dtype=np.uint8)


def with_torch():
    import torch

    held = torch.Generator()
    return numbers(40).map(lambda x: [torch.rand(1, generator=g).item() for g in (None, held)])


PIPELINES = {
    "maps": lambda: numbers(40).map(everything).map([Holder(), Holder()]).shuffle(5),
    "items": lambda: ds.GeneratorDataset(Holder(), "x"),
    "generator": lambda: ds.GeneratorDataset(generate, "x", num_shards=2, shard_id=1).map(Holder()),
    "plain generator": lambda: ds.GeneratorDataset(lambda: (n for n in range(40)), "x").map(everything),
    "seldom": lambda: numbers(900).map(seldom).batch(100).map(np.sum),
    "restores": lambda: numbers(900).map(restores).batch(100).map(np.sum),
    "mixed": lambda: numbers(40).map([image, ds.vision.RandomCrop(3), np.sum, everything]),
    "filter and flat_map": lambda: (
        numbers(60).filter(lambda x: random.random() < 0.5).flat_map(lambda x: [everything(x), everything(x)])
    ),
    "stateful": lambda: numbers(40).map(Holder(), stateful=True),
    "torch": with_torch,
}


def holding_generator():
    """That release seeded `noise` for each row; now it is the source's own state."""
    noise = random.Random(3)
    return ds.GeneratorDataset(lambda: (noise.random() for _ in range(12)), "x")


def values(iterator, count):
    """The next items, with None for an epoch's end."""
    rows = (next(iterator, None) for _ in range(count))
    return [row and round(float(np.sum(row[0] * np.arange(1, row[0].size + 1))), 9) for row in rows]


def record(dataset):
    ds.config.set_seed(11)
    with dataset.create_tuple_iterator(output_numpy=True) as iterator:
        return {"first": values(iterator, 5), "state": iterator.state_dict(), "rest": values(iterator, 45)}


if __name__ == "__main__":
    made = {name: record(make()) for name, make in (PIPELINES | {"holding": holding_generator}).items()}
    SAMPLE.write_text(json.dumps(made) + "\n")
