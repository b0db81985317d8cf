"""Draws depend on the seed, the op and the row, and on nothing else."""

import json
import logging
import random

import drawing_pipelines as recorded
import numpy as np
import pytest
from support import debug_mode, first_column, numbers

import mdpipe as ds

SLOW = ("torch", "seldom", "restores")
MODULE_GENERATOR = np.random.default_rng()


class Holder:
    def __init__(self):
        self.nested = {"generators": [np.random.default_rng(), np.random.RandomState(), random.Random()]}

    def __call__(self, x):
        return np.append(x, [generator.random() for generator in self.nested["generators"]])


def draw(x):
    return np.append(x, [random.random(), np.random.rand(), ds.rng().random(), MODULE_GENERATOR.random()])


def check_draws(dataset):
    ds.config.set_seed(5)
    before = random.getstate(), np.random.get_state()[1].tolist()
    with debug_mode():
        expected = first_column(dataset, epochs=2)
    assert first_column(dataset, epochs=2) == expected
    draws = np.array(expected)[:, 1:]
    assert len(np.unique(draws)) == draws.size
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_draws_differ_by_row_op_and_epoch_and_repeat_on_a_rerun():
    """pytorch#5059"""
    check_draws(numbers(40).map(draw, num_parallel_workers=3).map(draw).map(Holder(), num_parallel_workers=3))


@pytest.mark.slow
def test_torchs_generators_are_seeded_too():
    torch = pytest.importorskip("torch")
    held, before = torch.Generator(), torch.get_rng_state()

    def draw_with_torch(x):
        return np.append(x, [torch.rand(1, dtype=torch.float64, generator=g).item() for g in (None, held)])

    check_draws(numbers(40).map(draw_with_torch))
    assert torch.equal(torch.get_rng_state(), before)


def test_ranks_draw_differently_and_as_one_rank_would():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(1)
    shards = [first_column(numbers(8, num_shards=2, shard_id=rank).map(draw)) for rank in (0, 1)]
    assert sorted(shards[0] + shards[1]) == first_column(numbers(8).map(draw))


def test_appending_an_op_changes_no_draw():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(1)
    dataset = numbers(9, shuffle=True).map(draw).shuffle(3)
    twice = first_column(dataset.map(lambda x: x).repeat(2))
    assert twice[:9] == first_column(dataset)
    assert twice[9:] != twice[:9]


def test_shuffle_crop_filter_and_batch_give_equal_bytes():
    """pytorch#138989"""
    ds.config.set_seed(2)
    images = np.random.default_rng(0).integers(255, size=(300, 8, 8, 3), dtype=np.uint8)
    dataset = ds.NumpySlicesDataset(images, "image").shuffle(20).map(ds.vision.RandomCrop(4))
    dataset = dataset.filter(lambda image: image[0, 0, 0] % 3).batch(7)
    with debug_mode():
        expected = first_column(dataset)
    for workers in (1, 7):
        ds.config.set_num_parallel_workers(workers)
        assert first_column(dataset) == expected
    chance, got = random.Random(0), []
    with dataset.create_tuple_iterator() as iterator:
        for (batch,) in iterator:
            got.append(batch.tolist())
            iterator.resize(chance.choice(["MapOp(ID:4)", "FilterOp(ID:3)"]), chance.randint(1, 5), 1)
    assert got == expected


def test_an_unset_seed_is_drawn_and_logged(caplog):
    ds.config.set_debug_mode(True)
    dataset = numbers(30, shuffle=True)
    with caplog.at_level(logging.INFO, "mdpipe"):
        first = first_column(dataset)
    seed = int(caplog.messages[0].split("set_seed(")[1].split(")")[0])
    assert first_column(dataset) != first
    ds.config.set_seed(seed)
    assert first_column(dataset) == first


def test_a_shuffle_buffer_is_uniform():
    ds.config.set_debug_mode(True)
    ds.config.set_seed(0)
    orders = np.reshape(first_column(numbers(6).shuffle(4), epochs=400), (400, 6))
    assert np.bincount(orders[:, 0]).tolist() == pytest.approx([100] * 4, abs=30)
    assert all(sorted(order) == list(range(6)) for order in orders.tolist())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in recorded.PIPELINES]
)
@pytest.mark.parametrize("debug", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_first_releases_draws_and_states_still_hold(name, debug):
    ds.config.set_debug_mode(debug)
    if name == "torch":
        pytest.importorskip("torch")
    sample = json.loads(recorded.SAMPLE.read_text())[name]
    ds.config.set_seed(11)
    with recorded.PIPELINES[name]().create_tuple_iterator(output_numpy=True) as iterator:
        assert recorded.values(iterator, 50) == pytest.approx(sample["first"] + sample["rest"], abs=1e-6)
        iterator.load_state_dict(sample["state"])
        assert recorded.values(iterator, 45) == pytest.approx(sample["rest"], abs=1e-6)


def test_an_older_state_finishes_its_epoch_with_the_sources_generator_seeded_by_row(backend):
    sample = json.loads(recorded.SAMPLE.read_text())["holding"]
    with recorded.holding_generator().create_tuple_iterator(output_numpy=True) as iterator:
        iterator.load_state_dict(sample["state"])
        assert recorded.values(iterator, 8) == sample["rest"][:8]
