"""Random pipelines give what tests/plain_model.py gives, through resumes, resizes and killed workers."""

import json
import os
import random
import signal
import tempfile
from typing import NamedTuple

import numpy as np
import plain_model
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import debug_mode, wait_until

import mdpipe as ds

EPOCHS = 2


def _array(numbers):
    return np.array(numbers, np.int64)


def _on_arrays(function, convert=_array):
    return lambda *arrays: convert(function(*[array.tolist() for array in arrays]))


class Pair(NamedTuple):
    """One pipeline, built with mdpipe and with the model. Functions take and return lists."""

    real: ds.Dataset
    model: plain_model.Stream

    def both(self, op, *arguments):
        return Pair(getattr(self.real, op)(*arguments), getattr(self.model, op)(*arguments))

    def join(self, op, other):
        return Pair(getattr(self.real, op)(other.real), getattr(self.model, op)(other.model))

    def map(self, function, inputs=("x",), output="x"):
        real = self.real.map(_on_arrays(function), inputs, output)
        return Pair(real, self.model.map(function, inputs, output))

    def batched_map(self, function, group_size):
        each = _on_arrays(function)
        real = self.real.map(lambda rows: list(map(each, rows)), batched=True, group_size=group_size)
        return Pair(real, self.model.map(function, ["x"], "x"))

    def filter(self, predicate):
        return Pair(self.real.filter(_on_arrays(predicate, bool)), self.model.filter(predicate))

    def flat_map(self, function):
        real = self.real.flat_map(_on_arrays(function, lambda rows: list(map(_array, rows))))
        return Pair(real, self.model.flat_map(function))

    def padded_batch(self, size, drop):
        return Pair(self.real.padded_batch(size, drop, pad_info={}), self.model.batch(size, drop))

    def bucket(self, boundaries, sizes, drop):
        real = self.real.bucket_batch_by_length("x", boundaries, sizes, drop_remainder=drop)
        return Pair(real, self.model.bucket("x", boundaries, sizes, drop))

    def mix(self, other, weights):
        return Pair(ds.mix([self.real, other.real], weights), self.model.mix(other.model, weights))

    def flat(self):
        return self.map(lambda batch: [number for row in batch for number in row])


class Recipe:
    """Draws pipelines with one column, `x`."""

    def __init__(self, chance, folder, scale, bad_rows):
        self.chance, self.folder, self.scale, self.bad_rows = chance, folder, scale, bad_rows

    def pipeline(self):
        pair, (size, drop) = self._grow(2, self.chance.randint(1, 5)), self._batching()
        endings = [
            lambda: pair,
            lambda: pair.padded_batch(size, drop),
            lambda: pair.join("zip", self._grow(0, 1).both("rename", "x", "y")).padded_batch(size, drop),
        ]
        return self.chance.choice(endings)()

    def _batching(self):
        return self.chance.randint(2, 6), self.chance.random() < 0.3

    def _grow(self, depth, steps):
        pair = self._source()
        for _ in range(steps):
            pair = self._step(pair, depth)
        return pair

    def _source(self):
        chance = self.chance
        kind = chance.choice(["slices", "items", "sampler", "generator", "parquet", "jsonl"])
        first, size = chance.randrange(10**6), chance.randint(1, 30) * self.scale
        values = [[first + n] * (2 if kind == "slices" else n % 4 + 1) for n in range(size)]
        rows, arrays = [{"x": value} for value in values], list(map(_array, values))
        shuffle = kind != "generator" and chance.random() < 0.5
        if kind == "sampler":
            picks = chance.choices(range(size), k=size)
            real = ds.GeneratorDataset(arrays, "x", sampler=_Picks(picks))
            return Pair(real, plain_model.strided([rows[pick] for pick in picks]))

        how, shards = chance.choice(["whole", "whole", "arguments", "op", "exact"]), chance.randint(2, 4)
        place = (1, 0) if how == "whole" else (shards, chance.randrange(shards))
        given = {"num_shards": place[0], "shard_id": place[1]} if how == "arguments" else {}
        model = plain_model.strided(rows, shuffle, *place, exact=how == "exact")
        if kind == "slices":
            real = ds.NumpySlicesDataset(_array(values), "x", shuffle=shuffle, **given)
        elif kind == "items":
            real = ds.GeneratorDataset(arrays, "x", shuffle=shuffle, **given)
        elif kind == "generator":
            real = ds.GeneratorDataset(lambda: iter(arrays), "x", **given)
        else:
            step = chance.randint(3, 9) * self.scale
            blocks = [rows[start : start + step] for start in range(0, size, step)]
            real = self._files(kind, blocks, shuffle=shuffle and ds.Shuffle.FILES, **given)
            model = plain_model.in_blocks(blocks, shuffle, *place, exact=how == "exact")
        return Pair(real.shard(*place, exact=how == "exact") if how in ("op", "exact") else real, model)

    def _files(self, kind, blocks, **arguments):
        folder = tempfile.mkdtemp(dir=self.folder)
        for number, rows in enumerate(blocks):
            path = f"{folder}/{number:03}.{kind}"
            if kind == "parquet":
                parquet.write_table(pa.Table.from_pylist(rows), path)
            else:
                with open(path, "w") as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows)
        return (ds.ParquetDataset if kind == "parquet" else ds.JsonlDataset)(folder, **arguments)

    def _step(self, pair, depth):
        chance, scale, (n, drop) = self.chance, self.scale, self._batching()

        def other():
            return self._grow(depth - 1, chance.randint(0, 2))

        def zipped():
            return pair.join("zip", other().both("rename", "x", "y"))

        def fragile(x):
            if sum(x) % (n + 2) == 1:
                raise ValueError("a bad row")
            return x

        steps = [
            lambda: pair.map(lambda x: [(number * 31 + n) % 1000003 for number in x]),
            lambda: pair.batched_map(lambda x: [*x[:5], n], n),
            lambda: pair.filter(lambda x: sum(x) % (n + 1) != 0),
            lambda: pair.flat_map(lambda x: [[*x[:5], k] for k in range(sum(x) % 3)]),
            lambda: pair.both("shuffle", n),
            lambda: pair.both("shuffle", 3 * n * scale),
            lambda: pair.both("repeat", 2 + drop),
            lambda: pair.both("repeat").both("take", 7 * n * scale),
            lambda: pair.both("take", 3 * n * scale),
            lambda: pair.both("skip", n),
            lambda: pair.map(lambda x: [x[0], sum(x)]).both("batch", n, drop).flat(),
            lambda: pair.padded_batch(n, drop).flat(),
            lambda: pair.bucket([2, 4], [n, 2, 3], drop).flat(),
            lambda: pair.both("pack", "x", n, drop),
        ]
        steps += [lambda: pair.map(fragile), lambda: pair.filter(fragile)] * 2 * self.bad_rows
        if depth:
            steps += [
                lambda: pair.join("concat", other()),
                lambda: pair.mix(other(), [n, 3]),
                lambda: zipped().map(lambda y, x: x[:3] + y[:3], ["y", "x"]),
                lambda: zipped().both("project", ["y"]).both("rename", "y", "x"),
            ]
        return chance.choice(steps)()


class _Picks:
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def draw_case(seed, folder, scale, least_items):
    """A dataset, and the model's items for it, with None at the end of each epoch."""
    mode = [ds.ErrorSamplesMode.RETURN, ds.ErrorSamplesMode.SKIP, ds.ErrorSamplesMode.REPLACE][seed % 3]
    ds.config.set_seed(seed)
    ds.config.set_error_samples_mode(mode)
    ds.config.set_max_bad_row_share(1)
    recipe = Recipe(random.Random(seed), folder, scale, bad_rows=mode is not ds.ErrorSamplesMode.RETURN)
    while True:
        pair = recipe.pipeline()
        try:
            epochs = pair.model.epochs(EPOCHS, seed, replaces=mode is ds.ErrorSamplesMode.REPLACE)
        except plain_model.AllRowsBad:
            continue
        if len(epochs[0]) >= least_items:
            return pair.real, [item for rows in epochs for item in (*(list(r.items()) for r in rows), None)]


def next_item(iterator):
    row = next(iterator, None)
    return row and [(name, value.tolist()) for name, value in row.items()]


def check_stream(dataset, expected, chance, disturb=lambda iterator, at: None):
    """Reads the whole stream, and then its rest from a state that was saved on the way."""
    saved_at = chance.randrange(len(expected))
    with dataset.create_dict_iterator(output_numpy=True) as iterator:
        for at, item in enumerate(expected):
            if at == saved_at:
                state = json.dumps(iterator.state_dict())
            disturb(iterator, at)
            assert next_item(iterator) == item, f"item {at} of\n{dataset}"
        iterator.load_state_dict(json.loads(state))
        for at in range(saved_at, len(expected)):
            assert next_item(iterator) == expected[at], f"item {at}, resumed at {saved_at}, of\n{dataset}"


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.mark.parametrize("first_seed", seeds(range(0, 120, 20), range(120, 400, 20)))
def test_debug_mode_equals_the_model(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 20):
        dataset, expected = draw_case(seed, tmp_path, scale=1, least_items=0)
        with debug_mode():
            check_stream(dataset, expected, random.Random(seed))


@pytest.mark.parametrize("seed", seeds(range(1000, 1006), range(1006, 1018)))
def test_pools_equal_the_model_through_resizes_a_kill_and_a_resume(seed, tmp_path):
    dataset, expected = draw_case(seed, tmp_path, scale=6, least_items=10)
    chance = random.Random(seed)
    kill_at, resize_at = chance.randrange(5), chance.sample(range(len(expected)), 4)
    ds.config.set_num_parallel_workers(chance.randint(1, 2))
    ds.config.set_prefetch_size(chance.randint(1, 3))

    def disturb(iterator, at):
        if at == kill_at:
            number = chance.randrange(len(iterator.stats().ops))
            os.kill(wait_until(lambda: iterator.stats().ops[number].pids)[0], signal.SIGKILL)
        if at in resize_at:
            op = chance.choice(iterator.stats().ops).name
            iterator.resize(op, prefetch_size=chance.randint(1, 4))
            try:
                iterator.resize(op, num_parallel_workers=chance.randint(1, 3))
            except ValueError as refusal:
                assert "sequential" in str(refusal)

    check_stream(dataset, expected, chance, disturb)
