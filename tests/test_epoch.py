"""`ds.epoch()` is the epoch of the row, wherever the function runs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import first_column, numbers

import mdpipe as ds


async def awaited(x):
    await asyncio.sleep(0)
    return await asyncio.to_thread(ds.epoch)


class Epochs:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return ds.epoch()


PLACES = {
    "map": lambda: numbers(3).map(lambda x: ds.epoch()),
    "threads": lambda: numbers(3).map(lambda x: ds.epoch(), concurrency=3),
    "coroutines": lambda: numbers(3).map(awaited, concurrency=3),
    "batched": lambda: numbers(3).map(lambda xs: [ds.epoch()] * len(xs), batched=True),
    "items": lambda: ds.GeneratorDataset(Epochs(), "x"),
    "generator": lambda: ds.GeneratorDataset(lambda: (ds.epoch() for _ in range(3)), "x"),
    "repeat": lambda: numbers(1).map(lambda x: ds.epoch()).repeat(3),
    "inside a flat_map": lambda: numbers(1).flat_map(lambda x: ds.GeneratorDataset(Epochs(), "x")),
}


def test_every_kind_of_function_sees_its_rows_epoch(backend):
    parts = [make().rename("x", name) for name, make in PLACES.items()]
    with ds.zip(parts).create_dict_iterator(num_epochs=3, output_numpy=True) as rows:
        for epoch in range(3):
            assert list(rows) == [dict.fromkeys(PLACES, epoch)] * 3


def test_it_follows_set_epoch_and_a_loaded_state(backend):
    dataset = numbers(4).map(lambda x: 10 * ds.epoch() + x)
    with dataset.create_tuple_iterator(output_numpy=True) as rows:
        rows.set_epoch(5)
        assert next(rows) == [50]
        state = rows.state_dict()
        rows.set_epoch(0)
        assert next(rows) == [0]
        rows.load_state_dict(state)
        assert [x for _ in range(2) for (x,) in rows] == [51, 52, 53, 60, 61, 62, 63]


def test_where_it_cannot_be_known_it_is_an_error():
    ds.config.set_debug_mode(True)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ds.PipelineError, match="a thread that the function"):
        first_column(numbers(1).map(lambda x: pool.submit(ds.epoch).result()))
    with pytest.raises(RuntimeError, match="only inside a function"):
        ds.epoch()
